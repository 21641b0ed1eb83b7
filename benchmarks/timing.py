"""Time and memory measurement, and the format of the results."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

Repeat = Callable[[int], object]
"""Runs an operation the given number of times."""


class BenchmarkResult(NamedTuple):
    name: str
    measured: float
    baseline: float
    unit: str
    ratio: float
    target: str


def time_interleaved(
    candidates: Sequence[Repeat], counts: Sequence[int], round_count: int = 9
) -> list[float]:
    """Each candidate's median milliseconds per operation. The first round is a warm-up."""
    times: list[list[float]] = [[] for _ in candidates]
    for _ in range(1 + round_count):
        for repeat, count, samples in zip(candidates, counts, times, strict=True):
            start_time = perf_counter()
            repeat(count)
            samples.append((perf_counter() - start_time) / count * 1000)
    return [median(samples[1:]) for samples in times]


def make_repeat(operation: Callable[[], object]) -> Repeat:
    def repeat(count: int) -> None:
        for _ in range(count):
            operation()

    return repeat


def measure_time_and_memory(operation: Callable[[], object]) -> tuple[float, float]:
    """The seconds of one call, and its peak increase of resident memory in MB. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_mb, start_time = read_memory_mb("VmHWM"), perf_counter()
    operation()
    return perf_counter() - start_time, read_memory_mb("VmHWM") - initial_mb


def read_memory_mb(field: str, pid: int | str = "self") -> float:
    """`VmRSS` is a process's resident memory, and `VmHWM` its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def make_speedup_result(
    name: str, measured: float, baseline: float, unit: str, min_ratio: float | None = None
) -> BenchmarkResult:
    """The ratio is `baseline / measured`, so higher is better."""
    return BenchmarkResult(
        name, measured, baseline, unit, baseline / measured, f"≥ {min_ratio}" if min_ratio else ""
    )


def make_overhead_result(
    name: str, measured: float, baseline: float, unit: str, max_ratio: float | None = None
) -> BenchmarkResult:
    """The ratio is `measured / baseline`, so lower is better."""
    return BenchmarkResult(
        name, measured, baseline, unit, measured / baseline, f"≤ {max_ratio}" if max_ratio else ""
    )


def print_results(results: Iterable[BenchmarkResult]) -> None:
    """Print each result as a row of a Markdown table."""
    for result in results:
        cells = (cell if isinstance(cell, str) else f"{float(f'{cell:.3g}'):,g}" for cell in result)
        print(f"| {' | '.join(cells)} |", flush=True)
