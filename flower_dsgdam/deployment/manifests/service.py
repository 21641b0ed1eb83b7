"""The paths, commands and timeouts that all service managers share.

A service manager restarts a peer whenever it exits. A peer that has finished or failed permanently
therefore keeps serving status requests and probes: Docker's `on-failure` policy does not apply
after a reboot, and files cannot be copied out of a completed pod.
"""

from pathlib import PurePosixPath
from typing import Any

import yaml

from flower_dsgdam.deployment.fleet_file import HostConfig

BUNDLES_DIRECTORY, STATE_DIRECTORY = PurePosixPath("/srv/dsgdam"), PurePosixPath("/var/lib/dsgdam")
USER_ID = 1000
"""The image's UID, and the first regular user's on most Linux systems."""
STOP_TIMEOUT = 120
"""Seconds to finish a step, run a sync point and write a checkpoint."""
PROBE_INTERVAL, PROBE_TIMEOUT, START_TIMEOUT = 30, 25, 1800
"""Seconds. The start timeout is long because a peer loads its data before it listens."""
HEADER = "# Written by `dsgdam fleet init`. Change the fleet file and run that again.\n"


def build_command(host: HostConfig) -> list[str]:
    name = host.name
    return [
        "dsgdam",
        "peer",
        str(BUNDLES_DIRECTORY / name),
        "--out",
        str(STATE_DIRECTORY / name),
        "--stay",
    ]


def build_probe(host: HostConfig) -> list[str]:
    return ["dsgdam", "status", str(BUNDLES_DIRECTORY / host.name), "--health"]


def get_external_paths(host: HostConfig) -> list[str]:
    """The paths outside the bundle that must be readable in a sandbox."""
    return sorted({path for path in host.paths.values() if path.startswith("/")})


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_string(self, text: str) -> yaml.ScalarNode:
        # Go's parsers read more strings as numbers or booleans than PyYAML: 1e3, 0o7, y, n.
        needs_quotes = text[:1].isdigit() or text.lower() in ("y", "n")
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_string)


def render_yaml(*documents: dict[str, Any]) -> str:
    return HEADER + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)
