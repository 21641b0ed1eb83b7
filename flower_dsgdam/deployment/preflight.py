"""The checks of `dsgdam peer --check`. They do not train, and send nothing about the data."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flower_dsgdam.config.fingerprint import find_differences
from flower_dsgdam.deployment.status import PeerStatus, StatusClient
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.runtime.peer_status import PeerState
from flower_dsgdam.runtime.status_server import serve_status
from flower_dsgdam.storage.saved_model import load_warm_start
from flower_dsgdam.training.run_spec import RunSpec

_MISMATCH_REMEDY = "copy both bundles again from the same `dsgdam fleet init`"


@dataclass(frozen=True)
class CheckResult:
    subject: str
    message: str
    is_warning: bool = False
    """Whether the condition would prevent training if it persisted."""


def run_preflight_checks(spec: RunSpec, bundle: Bundle) -> Iterator[CheckResult]:
    """Raises InputError at the first check that requires a fix."""
    name = bundle.peer.name
    yield CheckResult("certificate", f"valid until {bundle.credentials.identity.expires:%Y-%m-%d}")

    dataset = spec.load_dataset([name])
    if spec.config.init:
        load_warm_start(Path(spec.config.init))
    yield CheckResult("compute", str(spec.device))
    for warning in dataset.warnings:
        yield CheckResult("data", warning)
    schemas = json.dumps(dataset.get_schemas(), indent=2, ensure_ascii=False)
    yield CheckResult("data", f"loaded; the other devices would receive this schema:\n{schemas}")

    statuses = StatusClient.from_bundle(bundle).get_all_statuses()
    if statuses.pop(name).answered:
        yield CheckResult("port", f"{name} is running at {bundle.peer.bind_address}")
    else:
        with serve_status(bundle, {"state": PeerState.CHECKING}, "it is only running --check"):
            pass
        yield CheckResult("port", f"{bundle.peer.bind_address} is free")
    local_config = spec.get_handshake_config(bundle.peer.run_id)
    for neighbor, status in statuses.items():
        _check_neighbor(neighbor, status, name, local_config)
        message = status.state_label + ("" if status.answered else f" ({status.reason})")
        yield CheckResult(f"neighbor {neighbor}", message, status.state is PeerState.UNREACHABLE)


def _check_neighbor(
    neighbor: str, status: PeerStatus, local_name: str, local_config: dict[str, str]
) -> None:
    if status.state is PeerState.REFUSED:
        raise InputError(f"{neighbor} is not trusted, because {status.reason}; {_MISMATCH_REMEDY}.")
    if status.handshake_config is None:
        return
    for key, local_value, remote_value in find_differences(local_config, status.handshake_config):
        raise InputError(
            f"{key} is {local_value} on {local_name} but {remote_value} on {neighbor}; "
            f"{_MISMATCH_REMEDY}."
        )
