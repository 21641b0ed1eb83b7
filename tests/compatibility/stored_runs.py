"""Copies a fixture to a writable directory, resumes it, and compares it with release 0.1.0.

    run = materialize_fixture("table", tmp_path)
    run.resume()
    assert_resumed_as_released(run)

These tests use only the public API, so that they also run against the release itself.
"""

import io
import json
import platform
import re
import runpy
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from flower_dsgdam import simulate
from tests.compatibility.cases import CASES, COMMON_OPTIONS, DEVICE_NAMES, TOTAL_STEPS
from tests.compatibility.certificates import compute_fleet_fingerprint, issue_certificates

FIXTURES = Path(__file__).parent / "fixtures"
TEXT_SUFFIXES = (".toml", ".json", ".jsonl")
ROOT_PLACEHOLDER, FINGERPRINT_PLACEHOLDER = "@ROOT@", "@FINGERPRINT@"
ADDRESS_PLACEHOLDERS = ("@ADDRESS_0@", "@ADDRESS_1@")
CLI_COMMAND = (sys.executable, "-m", "flower_dsgdam")
PROCESS_TIMEOUT = 300
TOLERANCE = 1e-5
# Metrics such as AUC are step functions of the weights.
METRIC_TOLERANCE = 1e-2


@dataclass(frozen=True)
class StoredRun:
    name: str
    root: Path
    """Holds `inputs/` and a directory for each case."""

    @property
    def case(self):
        return CASES[self.name]

    @property
    def directory(self):
        """The run directory, or a fleet's directory of bundles."""
        return self.root / self.name

    @property
    def fleet_file(self):
        return self.root / f"{self.name}.toml"

    @property
    def run_directories(self):
        """One for each device of a fleet, and otherwise only `directory`."""
        if self.case.runtime == "fleet":
            return [self.directory / name / "run" for name in DEVICE_NAMES]
        return [self.directory]

    def build_options(self):
        """The options that started the run, as keyword arguments of `simulate`."""
        options = COMMON_OPTIONS | self.case.options
        for key, value in options.items():
            if key == "init" or str(value).startswith("inputs/"):
                options[key] = str(self.root / value)
        return options | self.case.build_objects(self.root)

    def resume(self):
        """Continue to TOTAL_STEPS, as a user would."""
        arguments = ["--resume", "--out", self.directory]
        arguments += ["--steps", TOTAL_STEPS] if self.case.is_complete else []
        if self.case.runtime == "fleet":
            self.run_peers()
        elif self.case.runtime == "launch":
            run_processes([[*CLI_COMMAND, "launch", *arguments]], self.root)
        elif objects := self.case.build_objects(self.root):
            simulate(out=self.directory, resume=True, **objects)
        else:
            run_cli("simulate", *arguments)

    def run_peers(self, command=CLI_COMMAND, expected_exit_code=0):
        commands = [[*command, "peer", self.directory / name] for name in DEVICE_NAMES]
        run_processes(commands, self.root, expected_exit_code)

    def init_fleet(self):
        return run_cli("fleet", "init", self.fleet_file, "--out", self.directory)

    def start_new_run(self, **overrides):
        """Simulate one step from this run's model, with its options, and write nothing."""
        options = self.build_options() | {"init": self.run_directories[0], "steps": 1}
        return simulate(**options | {"faults": None} | overrides)


def materialize_fixture(name, root):
    """Copy the case `name` into `root`, and fill in paths, addresses and certificates."""
    run = StoredRun(name, root)
    for directory in filter(None, ("inputs", name, run.case.options.get("init"))):
        shutil.copytree(FIXTURES / directory, root / directory)
    replacements = dict(zip(ADDRESS_PLACEHOLDERS, find_free_addresses(), strict=True))
    replacements[ROOT_PLACEHOLDER] = str(root)
    if run.case.runtime == "fleet":
        shutil.copy(FIXTURES / run.fleet_file.name, root)
        issue_certificates(run.directory, DEVICE_NAMES)
        replacements[FINGERPRINT_PLACEHOLDER] = compute_fleet_fingerprint(run.directory)
    replace_text(root, replacements)
    return run


def assert_resumed_as_released(run):
    """The run continued from its checkpoint, and reached what release 0.1.0 reaches."""
    expected = read_expected(run.name)
    for directory in run.run_directories:
        assert not (directory / "earlier").exists(), f"{directory} was archived"
        assert has_stored_metrics(run, directory), f"{directory} did not use its checkpoint"
        expected_tensors = load_file(FIXTURES / "expected" / f"{run.name}.safetensors")
        assert_values_match(read_final_tensors(directory), expected_tensors)

        summary = read_json(directory / "summary.json")
        for key in ("status", "steps", "workers", "regroups", "lost_peers", "returned_peers"):
            assert summary[key] == expected["summary"][key], key
        assert_metrics_match(summary, expected["summary"])
        records = read_metrics(directory)
        assert [record["step"] for record in records] == expected["metrics_steps"]


def has_stored_metrics(run, directory):
    """Whether the stored records are intact.

    A restart reaches the same weights as a resume, but it replaces each record's `seconds`.
    """
    stored_records = read_metrics(FIXTURES / directory.relative_to(run.root))
    return read_metrics(directory)[: len(stored_records)] == stored_records


def assert_values_match(actual, expected):
    """Bitwise in the environment that wrote the fixtures, and to TOLERANCE elsewhere."""
    tolerance = 0 if is_reference_environment() else TOLERANCE
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_metrics_match(actual, expected):
    """Compare the counters and the test metrics."""
    tolerance = 0 if is_reference_environment() else METRIC_TOLERANCE
    for key, value in expected.items():
        if key in ("gradients", "exchanges"):
            assert actual[key] == value, key
        elif key.startswith(("test_", "robust_", "worst_")):
            assert actual[key] == pytest.approx(value, rel=tolerance, abs=tolerance), key


def describe_environment():
    """Everything that is known to change floating-point rounding."""
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    return {package: version(package) for package in ("torch", "numpy", "scipy")} | {
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu_model": match[1] if match else platform.processor(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "thread_count": torch.get_num_threads(),
    }


@cache
def is_reference_environment():
    return describe_environment() == read_json(FIXTURES / "expected/environment.json")


def read_json(path):
    return json.loads(path.read_bytes())


def read_expected(name):
    return read_json(FIXTURES / "expected" / f"{name}.json")


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_final_tensors(directory):
    return {
        f"{stem}/{name}": tensor
        for stem in ("model", "dual")
        for name, tensor in load_file(directory / f"{stem}.safetensors").items()
    }


def replace_text(root, replacements):
    for path in root.rglob("*"):
        if path.suffix in TEXT_SUFFIXES:
            text = path.read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            path.write_text(text)


def find_free_addresses():
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in DEVICE_NAMES
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def run_cli(*arguments):
    """Run `dsgdam` in this process, require exit code 0, and return its standard output."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["dsgdam", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        runpy.run_module("flower_dsgdam", run_name="__main__")
    assert not exit_info.value.code, stderr.getvalue()
    return stdout.getvalue()


def run_processes(commands, working_directory, expected_exit_code=0):
    """Run the commands concurrently, and wait for all to exit."""
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=working_directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        for process in processes:
            output, _ = process.communicate(timeout=PROCESS_TIMEOUT)
            assert process.returncode == expected_exit_code, output
