"""Loading and encoding a file for ten workers, against a file with a tenth of the rows."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.timing import (
    BenchmarkResult,
    make_overhead_result,
    measure_time_and_memory,
    print_results,
)
from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.training.run_spec import resolve_run_spec


def write_table(path: Path, row_count: int, seed: int | np.random.Generator = 0) -> None:
    values = np.random.default_rng(seed).normal(size=(row_count, 21))
    values[:, 20] = values[:, 0] + values[:, 20] > 1
    header = ",".join([*(f"x{column}" for column in range(20)), "label"])
    np.savetxt(path, values, "%.4g", ",", header=header, comments="")


def write_libsvm(path: Path, row_count: int) -> None:
    offsets = np.arange(0, 50_000, 1000)
    indices = np.random.default_rng(0).integers(1, 1001, (row_count, 50)) + offsets
    np.savetxt(path, np.c_[indices[:, 0] > 900, indices], "%d" + " %d:1" * 50)


def load_and_encode(path: Path) -> None:
    spec = resolve_run_spec({"data": path})
    dataset = spec.load_dataset(spec.topology.names)
    encoding = dataset.fit_encoding(InProcessGroup(spec.topology), standardize=True)
    dataset.encode(encoding, device=torch.device("cpu"), dtype=torch.float32)


def measure_loading(warmup_path: Path, path: Path) -> tuple[float, float]:
    load_and_encode(warmup_path)  # Excludes lazy imports from the measurement.
    return measure_time_and_memory(lambda: load_and_encode(path))


def run_benchmark() -> Iterator[BenchmarkResult]:
    cases = [
        ("a CSV file of 20 columns", "csv", write_table, 1_000_000),
        ("a LIBSVM file with 50 of 50,000 features", "svm", write_libsvm, 100_000),
    ]
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as directory, pool:
        for name, suffix, write_file, row_count in cases:
            paths = {
                size: Path(directory, f"{size}.{suffix}")
                for size in (50, row_count, row_count // 10)
            }
            list(pool.map(write_file, paths.values(), paths))
            warmup_path, *files = paths.values()
            large, small = pool.map(measure_loading, [warmup_path, warmup_path], files)
            label = f"{name}: {row_count:,} rows, against {row_count // 10:,}"
            for measured, baseline, unit in zip(large, small, ("s", "MB"), strict=True):
                yield make_overhead_result(label, measured, baseline, unit, 10)


if __name__ == "__main__":
    print_results(run_benchmark())
