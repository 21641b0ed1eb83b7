"""The resident memory of `dsgdam peer` for each model, on a ring of three. Linux only.

python -m benchmarks.peer_memory [MODEL...]
"""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w

from benchmarks.loading import write_table
from benchmarks.timing import BenchmarkResult, make_overhead_result, print_results, read_memory_mb
from flower_dsgdam.deployment.fleet_file import read_fleet
from flower_dsgdam.deployment.provision import provision
from flower_dsgdam.runtime.address import find_free_addresses
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.storage.summary import RunStatus

IMAGE_OPTIONS = {"problem": "fair", "batch-size": 32}
EXPERIMENTS = {
    "linear": {"steps": 3000},
    "mlp": {"steps": 1000},
    "cnn": IMAGE_OPTIONS | {"steps": 200, "eval-every": 50},
    "resnet18": IMAGE_OPTIONS | {"steps": 30, "eval-every": 10},
}
ROW_COUNT, IMAGE_COUNT = 10_000, 1000


def measure_torch_import_memory() -> float:
    code = "import torch, benchmarks.timing as timing; print(timing.read_memory_mb('VmHWM'))"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def write_data(stem: Path, use_images: bool, random: np.random.Generator) -> Path:
    """A CSV file of 20 columns, or images of CIFAR-10's size."""
    if use_images:
        pixels = random.integers(256, size=(IMAGE_COUNT, 32, 32, 3), dtype=np.uint8)
        np.savez(
            path := stem.with_suffix(".npz"), images=pixels, labels=np.arange(IMAGE_COUNT) % 10
        )
        return path
    write_table(path := stem.with_suffix(".csv"), ROW_COUNT, random)
    return path


def write_bundles(model: str, directory: Path) -> list[Path]:
    experiment = EXPERIMENTS[model] | {"model": model, "peer-timeout": 120}
    hosts, random = [], np.random.default_rng(0)
    for name, address in zip("abc", find_free_addresses(3), strict=True):
        data = write_data(directory / name, "problem" in experiment, random)
        hosts.append({"name": name, "address": address, "data": str(data)})
    (directory / "fleet.toml").write_text(
        tomli_w.dumps({"experiment": experiment, "device": hosts})
    )
    provision(read_fleet(directory / "fleet.toml"), directory / "fleet")
    return [directory / "fleet" / host["name"] for host in hosts]


def measure_peer_memory(model: str) -> tuple[float, float, float]:
    """In MB: the maximum peak of any peer, and one peer's median in the second and last quarter."""
    with TemporaryDirectory() as directory, ExitStack() as stack:
        bundles, peers, samples = write_bundles(model, Path(directory)), [], []
        for bundle in bundles:
            log = stack.enter_context((bundle / "log").open("w"))
            # Without --stay, the exit would add the pages that CUDA's destructors touch.
            command = [sys.executable, "-m", "flower_dsgdam", "peer", str(bundle), "--stay"]
            peers.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(peers[-1].kill)

        runs = [RunDirectory(bundle / "run") for bundle in bundles]
        while not all(summaries := [run.read_summary() for run in runs]):
            if any(peer.poll() is not None for peer in peers):
                raise RuntimeError("\n".join((bundle / "log").read_text() for bundle in bundles))
            if (runs[0].path / "metrics.jsonl").exists():
                samples.append(read_memory_mb("VmRSS", peers[0].pid))
            time.sleep(0.1)
        if any(summary.status is not RunStatus.COMPLETE for summary in summaries):
            raise RuntimeError(summaries)
        peak = max(read_memory_mb("VmHWM", peer.pid) for peer in peers)
    quarters = np.array_split(samples, 4)
    return peak, float(median(quarters[1])), float(median(quarters[3]))


def run_benchmark(models: Sequence[str]) -> Iterator[BenchmarkResult]:
    torch_mb = measure_torch_import_memory()
    for model in models:
        peak, second_quarter, last_quarter = measure_peer_memory(model)
        if model == "linear":
            label = "a peer's peak with the linear model, above `import torch`, against 250 MB"
            yield make_overhead_result(label, peak - torch_mb, 250, "MB", 1)
        if model == "resnet18":
            yield make_overhead_result(
                "a peer's peak with ResNet-18, against 2 GB", peak, 2000, "MB", 1
            )
        yield make_overhead_result(
            f"a peer's peak, {model}, against `import torch`", peak, torch_mb, "MB"
        )
        label = "a peer's memory in the last quarter, against the second"
        yield make_overhead_result(label, last_quarter, second_quarter, "MB")


if __name__ == "__main__":
    print_results(run_benchmark(sys.argv[1:] or list(EXPERIMENTS)))
