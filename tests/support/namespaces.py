"""Virtual hosts in separate network and mount namespaces, on an isolated bridge."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

import pytest

from tests.support.polling import wait_until

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
TIMEOUT = 240


def skip_or_fail(requirement):
    """Skip the test, or fail it in CI, where every requirement must be met."""
    (pytest.fail if os.environ.get("DSGDAM_CI") else pytest.skip)(f"requires {requirement}")


def require_executable(name):
    return shutil.which(name, path=PATH) or skip_or_fail(f"{name}; .ci/install-tools installs it")


def wait_while_running(predicate, *processes):
    """`wait_until`, but it also fails as soon as a process exits. A failure includes the logs."""

    def check_predicate():
        if not (result := predicate()):
            assert all(process.poll() is None for process in processes), "A process has exited."
        return result

    try:
        return wait_until(check_predicate, poll_interval=0.02, timeout=TIMEOUT)
    except AssertionError as error:
        error.add_note("\n".join(process.log.read_text() for process in processes))
        raise


class Process(subprocess.Popen):
    """Writes its output to `log`. `kill` signals its entire process group."""

    def __init__(self, command, log, **environment):
        self.log = log
        environment = os.environ | {"PATH": PATH, "OMP_NUM_THREADS": "1"} | environment
        with log.open("w") as file:
            super().__init__(
                command, stdout=file, stderr=file, env=environment, start_new_session=True
            )

    def assert_exit_code(self, expected):
        with suppress(subprocess.TimeoutExpired):
            self.wait(TIMEOUT)
        assert self.returncode == expected, self.log.read_text()
        return self.log.read_text()

    def log_contains(self, text):
        return text in self.log.read_text()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Host:
    def __init__(self, log_directory, stack, parent=None):
        self._log_directory, self._stack = log_directory, stack
        prefix = parent.nsenter_command if parent else []
        # The namespaces exist until the stdin of `cat` is closed.
        command = [
            *prefix,
            require_executable("unshare"),
            "--net",
            "--mount",
            "sh",
            "-c",
            "echo; cat",
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        owner_process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not owner_process.stdout.readline():
            skip_or_fail(
                f"the privilege to create namespaces ({owner_process.stderr.read().strip()})"
            )
        self.pid = owner_process.pid
        self.nsenter_command = [
            require_executable("nsenter"),
            f"--target={self.pid}",
            "--net",
            "--mount",
        ]

    def start(self, *command, directory="/", **environment):
        log = self._log_directory / f"{len(list(self._log_directory.iterdir()))}.log"
        command = [*self.nsenter_command, "env", f"--chdir={directory}", *map(str, command)]
        process = Process(command, log, **environment)
        self._stack.callback(process.kill)
        return process

    def run(self, *command, **options):
        return self.start(*command, **options).assert_exit_code(0)

    def run_shell(self, script):
        self.run("sh", "-ec", script)

    def mount(self, source, target, mode="rw"):
        """Bind-mount `source`. To create `target` only on this host, call `mount_tmpfs` first."""
        source, parent, target = (
            shlex.quote(str(path)) for path in (source, Path(target).parent, target)
        )
        create_target = f"if [ -d {source} ]; then mkdir -p {target}; else touch {target}; fi"
        self.run_shell(
            f"mkdir -p {parent}; [ -e {target} ] || {create_target}; "
            f"mount -Bo {mode} {source} {target}"
        )

    def mount_tmpfs(self, *directories):
        """Mount an empty tmpfs, private to this host, on each directory."""
        self.run_shell(
            "; ".join(f"mount -t tmpfs none {shlex.quote(str(path))}" for path in directories)
        )

    def write_hosts_file(self, addresses):
        """Replace this host's /etc/hosts with `addresses`, keyed by host name."""
        file = self._log_directory / f"{self.pid}.hosts"
        file.write_text("".join(f"{address} {name}\n" for name, address in addresses.items()))
        self.mount(file, "/etc/hosts")


class VirtualBridge(ExitStack):
    def __init__(self, log_directory):
        super().__init__()
        require_executable("ip")
        log_directory.mkdir()
        self._log_directory, self._bridge_host = log_directory, Host(log_directory, self)
        self._bridge_host.run_shell("ip link add name switch up type bridge")

    def add_host(self, *addresses):
        host = Host(self._log_directory, self, self._bridge_host)
        port = f"port{host.pid}"
        # The MAC is derived from the addresses, so that it persists across a simulated reboot.
        mac = b"\x02" + sha256(repr(addresses).encode()).digest()[:5]
        self._bridge_host.run_shell(
            f"ip link add name {port} type veth peer name eth0 address {mac.hex(':')} "
            f"netns {host.pid}; "
            f"ip link set {port} master switch up"
        )
        address_commands = [
            f"ip address add {address}/{'64 nodad' if ':' in address else 24} dev eth0"
            for address in addresses
        ]
        host.run_shell("; ".join(["ip link set lo up", "ip link set eth0 up", *address_commands]))
        return host
