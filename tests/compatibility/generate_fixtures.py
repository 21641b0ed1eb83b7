"""Writes `fixtures/` with release 0.1.0, and records what that release predicts and resumes to.

From the repository's root, with CHECKOUT the absolute path of a clone at commit 5442fc4:

    OMP_NUM_THREADS=1 PYTHONPATH=CHECKOUT:$PWD python tests/compatibility/generate_fixtures.py

Run it only to add a case. If a compatibility test fails, the code has broken a released format.
"""

import bz2
import json
import runpy
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tomli_w
import torch
from safetensors.torch import save_file

import flower_dsgdam
from tests.compatibility import stored_runs
from tests.compatibility.cases import CASES, DEVICE_NAMES, STOP_STEP
from tests.compatibility.certificates import compute_fleet_fingerprint
from tests.compatibility.stored_runs import FIXTURES, StoredRun

RELEASE_COMMIT = "5442fc4"
PARTIAL_EXIT_CODE = 3
USER_CODE = '''\
"""A user's methods and problem. A device's origin.json has a digest of this file: do not edit."""

from dataclasses import dataclass

import torch
from torch import nn

from flower_dsgdam import Method, Pair, Problem


@dataclass
class State:
    z: torch.Tensor
    previous_gradient: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Optimistic(Method):
    optimism: float = 1.0

    def init(self, z, step, oracle):
        return State(z, torch.zeros_like(z))

    def step(self, state, step, oracle, gossip):
        z = state.z
        exchange = gossip.start(z, torch.empty_like(z))
        gradient = oracle.add_fields(torch.zeros_like(z), oracle.draw(step), (Pair(1, 1), z))
        update = gradient + self.optimism * (gradient - state.previous_gradient)
        state.z = oracle.project(z + exchange.wait() - oracle.rate(self.step_size) * update)
        state.previous_gradient = gradient


@dataclass(frozen=True, kw_only=True)
class Unstable(Optimistic):
    @classmethod
    def defaults(cls, advice):
        return {"step_size": super().defaults(advice)["step_size"] * 16}


class Instrumental(Problem):
    def variables(self):
        return nn.Linear(1, 1), nn.Linear(1, 1)

    def loss(self, x, y, batch):
        inputs, instruments, outcomes = batch
        critic = y(instruments)
        return (critic * (outcomes - x(inputs)) - critic**2 / 2).mean()

    def data(self, worker, workers):
        rows = torch.arange(50.0)[:, None] + worker
        instruments, confounder = rows % 7 / 2 - 1.5, rows % 5 / 2 - 1
        inputs = instruments + confounder
        return inputs, instruments, 2 * inputs + confounder
'''


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def generate_table(rng, row_count, regions):
    yield "id,age,dose,region,outcome"
    for index in range(row_count):
        age, dose, region = rng.integers(20, 80), rng.normal(5, 2), rng.choice(regions)
        score = (age - 55) / 15 + (dose - 5) / 2 + (region == "north") + rng.normal()
        dose_text = "" if index % 5 == 0 else f"{dose:.2f}"
        yield f"P{rng.integers(10**6)},{age},{dose_text},{region},{'yes' if score > 0.5 else 'no'}"


def generate_regression(rng, row_count):
    yield "a,b,c,d,price"
    for features in rng.normal(size=(row_count, 4)):
        price = 3 + features @ [1, -2, 0.5, 0] + rng.normal(0, 0.3)
        yield ",".join(f"{value:.2f}" for value in (*features, price))


def generate_libsvm(rng, row_count, feature_count, nonzero_count):
    for _ in range(row_count):
        # The last feature is in every row, so that each worker sees the same feature count.
        indices = np.sort(rng.choice(feature_count - 1, nonzero_count - 1, replace=False)) + 1
        values = rng.normal(size=nonzero_count)
        label = "+1" if values[-1] + values[0] + rng.normal() > 0.5 else "-1"
        pairs = zip([*indices, feature_count], values, strict=True)
        yield " ".join([label, *(f"{index}:{value:.2f}" for index, value in pairs)])


def write_images(path, rng, image_count):
    labels = np.arange(image_count) % 3
    images = rng.integers(0, 160, (image_count, 6, 6), dtype=np.uint8)
    images[np.arange(image_count), 2 * labels] += 90
    np.savez_compressed(path, images=images, labels=labels)


def write_inputs(directory):
    rng = np.random.default_rng(0)
    for name, regions in zip(DEVICE_NAMES, (["north", "south"], ["south", "east"]), strict=True):
        write_lines(directory / "sites" / f"{name}.csv", generate_table(rng, 80, regions))
    write_lines(directory / "new_table.csv", generate_table(rng, 10, ["north", "east", "unseen"]))
    for prefix, row_count in (("", 150), ("new_", 8)):
        write_lines(directory / f"{prefix}regression.csv", generate_regression(rng, row_count))
        write_lines(directory / f"{prefix}dense.libsvm", generate_libsvm(rng, row_count, 6, 5))
        write_images(directory / f"{prefix}images.npz", rng, row_count)
    # Rows are stored sparse only above 2**25 elements. Repeated rows keep the file small.
    sparse_lines = [f"{line}\n" for line in generate_libsvm(rng, 100, 1024, 4)]
    (directory / "sparse.libsvm.bz2").write_bytes(
        bz2.compress("".join(sparse_lines * 450).encode())
    )
    (directory / "new_sparse.libsvm").write_text("".join(sparse_lines[:8]))
    inputs = torch.from_numpy(rng.normal(size=(120, 5))).float()
    tensors = {"inputs": inputs, "labels": (inputs[:, :2].sum(1) > 0.5).long()}
    save_file(tensors, directory / "tensors.safetensors")
    (directory / "user_code.py").write_text(USER_CODE)


@contextmanager
def request_stop_at(stop_step):
    """Do what SIGTERM does, but at a fixed step. This relies on the release's internals."""
    trainer_class = resolve_name("flower_dsgdam.training.loop:Trainer")
    original_init = trainer_class.__init__

    def init_with_observer(trainer, plan, dataset, backend, observers=(), checkpoints=None):
        observer = SimpleNamespace(
            advance=lambda step: step == stop_step and trainer.stop.set(),
            measured=lambda record: None,
        )
        original_init(trainer, plan, dataset, backend, [*observers, observer], checkpoints)

    with patch.object(trainer_class, "__init__", init_with_observer):
        yield


def write_simulated_run(run):
    options = run.build_options() | ({"steps": STOP_STEP} if run.case.is_complete else {})
    with nullcontext() if run.case.is_complete else request_stop_at(STOP_STEP):
        summary = flower_dsgdam.simulate(out=run.directory, **options).summary
    assert summary["status"] == ("complete" if run.case.is_complete else "partial"), summary


def write_launched_run(run):
    options = run.build_options() | {"steps": STOP_STEP, "out": run.directory}
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    stored_runs.run_processes([[*stored_runs.CLI_COMMAND, "launch", *arguments]], run.root)
    peer_files = sorted(run.directory.glob("peers/*/peer.toml"))
    insert_address_placeholders(
        run, [tomllib.loads(path.read_text())["listen"] for path in peer_files]
    )


def write_fleet(run):
    experiment, addresses = run.build_options(), stored_runs.find_free_addresses()
    devices = [
        {"name": name, "address": address}
        for name, address in zip(DEVICE_NAMES, addresses, strict=True)
    ]
    if Path(experiment["data"]).is_dir():
        data_directory = experiment.pop("data")
        devices = [
            device | {"data": f"{data_directory}/{device['name']}.csv"} for device in devices
        ]
    experiment = {key.replace("_", "-"): value for key, value in experiment.items()}
    run.fleet_file.write_text(tomli_w.dumps({"experiment": experiment, "device": devices}))
    run.init_fleet()
    run.run_peers([sys.executable, Path(__file__).absolute()], PARTIAL_EXIT_CODE)
    insert_address_placeholders(run, addresses)
    fingerprint = compute_fleet_fingerprint(run.directory)
    stored_runs.replace_text(run.root, {fingerprint: stored_runs.FINGERPRINT_PLACEHOLDER})


def insert_address_placeholders(run, addresses):
    replacements = dict(zip(addresses, stored_runs.ADDRESS_PLACEHOLDERS, strict=True))
    stored_runs.replace_text(run.root, replacements)


def write_fixtures(root):
    write_inputs(root / "inputs")
    writers = {"simulate": write_simulated_run, "launch": write_launched_run, "fleet": write_fleet}
    for name, case in CASES.items():
        torch.manual_seed(0)
        writers[case.runtime](StoredRun(name, root))
        if not case.has_checkpoint:
            shutil.rmtree(root / name / "checkpoints")
    for directory in root.rglob("checkpoints"):
        # One case keeps the previous checkpoint too, to test the fallback.
        if directory.parent.name != "table":
            for path in sorted(directory.iterdir())[:-1]:
                path.unlink()
    stored_runs.replace_text(root, {str(root): stored_runs.ROOT_PLACEHOLDER})

    secret_files = ("*.pem", "kubernetes-secrets.yaml")
    derived_files = ("manifests", "report.html", "log", "pid", "__pycache__")
    shutil.rmtree(FIXTURES, ignore_errors=True)
    shutil.copytree(root, FIXTURES, ignore=shutil.ignore_patterns(*secret_files, *derived_files))


def record_expected_results(name, root):
    run = stored_runs.materialize_fixture(name, root)
    case, directory = run.case, run.run_directories[0]
    model = flower_dsgdam.load_model(directory, case.build_module())
    expected = {"threshold": model.threshold, "classes": model.encoding.classes}
    if case.prediction_input:
        expected["labels"], expected["scores"] = model.predict(root / case.prediction_input)
    expected["init_metrics"] = run.start_new_run().metrics[0]
    if case.has_checkpoint:
        run.resume()
        summary = stored_runs.read_json(directory / "summary.json")
        expected["summary"] = summary
        expected["metrics_steps"] = [row["step"] for row in stored_runs.read_metrics(directory)]
        tensors = stored_runs.read_final_tensors(directory)
        save_file(tensors, FIXTURES / "expected" / f"{name}.safetensors")
    text = json.dumps(expected, indent=2).replace(str(root), stored_runs.ROOT_PLACEHOLDER)
    write_lines(FIXTURES / "expected" / f"{name}.json", [text])


def main():
    checkout = Path(flower_dsgdam.__file__).parents[1]
    command = [
        "git",
        "-C",
        checkout,
        "describe",
        "--always",
        "--dirty",
        "--abbrev=7",
        "--exclude=*",
    ]
    if (commit := subprocess.check_output(command, text=True).strip()) != RELEASE_COMMIT:
        sys.exit(f"{checkout} is at {commit}; put a clone at {RELEASE_COMMIT} first on PYTHONPATH.")

    with TemporaryDirectory() as temporary_directory:
        workspace = Path(temporary_directory).resolve()
        write_fixtures(workspace / "source")
        environment = json.dumps(stored_runs.describe_environment(), indent=2)
        write_lines(FIXTURES / "expected/environment.json", [environment])
        for name in CASES:
            record_expected_results(name, workspace / name)
    for path in filter(Path.is_file, FIXTURES.rglob("*")):
        for forbidden in (workspace.name.encode(), b"PRIVATE KEY"):
            assert forbidden not in path.read_bytes(), f"{path} contains {forbidden}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        with request_stop_at(STOP_STEP):
            runpy.run_module("flower_dsgdam", run_name="__main__")
    else:
        main()
