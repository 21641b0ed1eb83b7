"""The time of a simulator step with a linear model, on data of a9a's size.

DECENT_BENCH_PYTHON names an interpreter that has decent-bench, which needs Python 3.13.
"""

import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.networks import (
    FEATURE_COUNT,
    ROW_COUNT,
    CustomAuc,
    WorkerLoop,
    make_simulator_repeat,
)
from benchmarks.timing import (
    BenchmarkResult,
    Repeat,
    make_overhead_result,
    make_speedup_result,
    measure_time_and_memory,
    print_results,
    time_interleaved,
)
from flower_dsgdam import simulate
from flower_dsgdam.algorithms import METHODS


def make_random_dataset(row_count: int = ROW_COUNT) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(row_count, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0.7).long()


@contextmanager
def start_gt_sarah(python: str, worker_count: int) -> Iterator[Repeat]:
    script = Path(__file__).with_name("gt_sarah.py")
    command = [python, "-P", str(script), *map(str, (worker_count, ROW_COUNT, FEATURE_COUNT))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run_steps(count: int) -> None:
            os.write(process.stdin.fileno(), b"%d\n" % count)
            if not process.stdout.readline():
                raise RuntimeError(f"decent-bench exited with code {process.wait()}.")

        yield run_steps


def compare_with_baselines(
    worker_count: int, min_loop_speedup: int, min_gt_sarah_speedup: int
) -> Iterator[BenchmarkResult]:
    data, prefix = make_random_dataset(), f"simulator, K = {worker_count}, against"
    simulator = make_simulator_repeat(data=data, workers=worker_count)
    problem = CustomAuc(nn.Linear(FEATURE_COUNT, 1), 0.24)
    loop = WorkerLoop(problem, data, worker_count, 100).run_steps
    counts = [10_000 // worker_count, 512 // worker_count]
    times = time_interleaved([simulator, loop], counts)
    yield make_speedup_result(
        f"{prefix} a per-worker autograd loop", *times, "ms/step", min_loop_speedup
    )
    if python := os.environ.get("DECENT_BENCH_PYTHON"):
        with start_gt_sarah(python, worker_count) as gt_sarah:
            times = time_interleaved([simulator, gt_sarah], counts)
        yield make_speedup_result(
            f"{prefix} decent-bench's GT-SARAH", *times, "ms/step", min_gt_sarah_speedup
        )


def measure_variants() -> Iterator[BenchmarkResult]:
    data = make_random_dataset()
    variants = {name: {"algorithm": name} for name in METHODS if not METHODS[name].max_workers}
    variants |= {name: {"compress": name} for name in ("int8", "int4")}
    variants |= {f"the problem {name}": {"problem": name} for name in ("fair", "robust")}
    candidates = [make_simulator_repeat(data=data, **options) for options in variants.values()]
    default_time, *variant_times = time_interleaved(
        candidates, [200] * len(candidates), round_count=5
    )
    for name, time in zip(list(variants)[1:], variant_times, strict=True):
        yield make_overhead_result(
            f"{name}, K = 10, against the default", time, default_time, "ms/step"
        )


def measure_full_run(worker_count: int) -> tuple[float, float]:
    """The seconds and added megabytes of 100 steps, including setup."""
    simulate(data=make_random_dataset(100), steps=1)
    return measure_time_and_memory(
        lambda: simulate(
            data=make_random_dataset(20 * worker_count),
            workers=worker_count,
            batch_size=10,
            steps=100,
        )
    )


def measure_scaling() -> Iterator[BenchmarkResult]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        large, small = pool.map(measure_full_run, (10_000, 1000))
    for measured, baseline, unit in zip(large, small, ("s", "MB"), strict=True):
        yield make_overhead_result(
            "a run of 10,000 workers on a ring, against 1,000", measured, baseline, unit, 10
        )


def run_benchmark() -> Iterator[BenchmarkResult]:
    yield from compare_with_baselines(10, 40, 15)
    yield from compare_with_baselines(256, 70, 25)
    yield from measure_variants()
    yield from measure_scaling()


if __name__ == "__main__":
    print_results(run_benchmark())
