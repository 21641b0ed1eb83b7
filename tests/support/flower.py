"""Runs Flower's executables offline: no telemetry, no installs, and loopback addresses only."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from flower_dsgdam.runtime.address import find_free_addresses

APPS = Path(__file__).parents[2] / "apps"
OFFLINE_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "UV_OFFLINE": "1",
}
TIMEOUT = 900


class FlowerRunResult(NamedTuple):
    status: str
    """The run's status in `flwr ls`. `flwr run` itself exits with 0 even if the run fails."""
    log: str
    seconds: float


class FlowerEnvironment:
    """A temporary home directory for Flower and, where the system allows, a network namespace."""

    def __init__(self):
        # Ray's sockets need a short path.
        self.home = Path(tempfile.mkdtemp(prefix="flwr-")).resolve()
        # Without this file, Ray probes cloud metadata endpoints.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        (self.home / ".flwr").mkdir()
        self._env = os.environ | OFFLINE_VARIABLES
        self._env |= dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), str(self.home))
        self._env["FLWR_HOME"] = str(self.home / ".flwr")
        self._env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._processes, self._command_prefix = [], []
        self._enter_namespace()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.home, ignore_errors=True)

    def start_superlink(self, simulation):
        (self.address,) = find_free_addresses(1)
        connection = f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{self.address}"'
        (self.home / ".flwr" / "config.toml").write_text(f"{connection}\ninsecure = true\n")
        arguments = ["--insecure", *_format_listen_flags(self.address)]
        self._spawn("superlink", "flower-superlink", *arguments, *["--simulation"] * simulation)
        self._wait_for_log("superlink", "Uvicorn running")

    def start_supernodes(self, configs):
        """Return the SuperNodes' processes, once all have connected."""
        processes = {}
        for config, api_address in zip(configs, find_free_addresses(len(configs)), strict=True):
            arguments = [
                "--insecure",
                "--superlink",
                self.address,
                *_format_listen_flags(api_address),
            ]
            name = f"supernode-{len(self._processes)}"
            processes[name] = self._spawn(
                name, "flower-supernode", *arguments, "--node-config", _format_config(config)
            )
        for name in processes:
            self._wait_for_log(name, "SuperNode ID")
        return list(processes.values())

    def run(self, app, config=None, node_count=None):
        arguments = ["flwr", "run", APPS / app, "--stream"]
        arguments += ["--run-config", _format_config(config)] if config else []
        arguments += ["--federation-config", f"num-supernodes={node_count}"] if node_count else []
        start_time = time.monotonic()
        log = self.run_command(*arguments)
        seconds = time.monotonic() - start_time
        while True:
            runs = json.loads(self.run_command("flwr", "ls", "--format", "json"))["runs"]
            status = max(runs, key=lambda run: run["pending-at"])["status"]
            if status.startswith("finished") or time.monotonic() > start_time + TIMEOUT:
                return FlowerRunResult(status, log, seconds)

    def run_command(self, *arguments):
        completed = subprocess.run(
            [*self._command_prefix, *map(str, arguments)],
            env=self._env,
            cwd=self.home,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT,
        )
        assert completed.returncode == 0, completed.stdout
        return completed.stdout

    def stop(self):
        """Terminate the started processes, and return those that are still running after that."""
        for process in reversed(self._processes):
            process.terminate()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        deadline = time.monotonic() + 30
        while (remaining := self.list_processes()) and time.monotonic() < deadline:
            psutil.wait_procs(remaining, 0.3)
        return remaining

    def list_processes(self):
        """The started processes and their descendants, orphans too, found by working directory."""
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] == str(self.home)
        ]

    def _enter_namespace(self):
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            return
        arguments = ["unshare", "-n", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        namespace_process = subprocess.Popen(arguments, **pipes)
        self._processes.append(namespace_process)
        if namespace_process.stdout.readline():
            self._command_prefix = ["nsenter", "-n", "-t", str(namespace_process.pid)]

    def _spawn(self, name, *arguments):
        with (self.home / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._command_prefix, *arguments],
                env=self._env,
                cwd=self.home,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def _wait_for_log(self, name, text):
        log, deadline = self.home / f"{name}.log", time.monotonic() + 180
        while text not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)


def _format_listen_flags(address):
    host, port = address.split(":")
    return ["--host", host, "--port", port]


def _format_config(values):
    return " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in values.items())
