"""`dsgdam compare` for the paper's Figures 1 and 2, with three seeds, against ten minutes."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.timing import BenchmarkResult, make_overhead_result, print_results

EXPERIMENTS_DIRECTORY = Path(__file__).parents[1] / "experiments"


def run_benchmark() -> Iterator[BenchmarkResult]:
    start_time = perf_counter()
    for name in ("figure-1.toml", "figure-2.toml"):
        with TemporaryDirectory() as out:
            arguments = ["compare", str(EXPERIMENTS_DIRECTORY / name), "--out", out]
            command = [sys.executable, "-m", "flower_dsgdam", *arguments]
            subprocess.run(command, check=True, capture_output=True)
    yield make_overhead_result(
        "Figures 1 and 2, against ten minutes", perf_counter() - start_time, 600, "s", 1
    )


if __name__ == "__main__":
    print_results(run_benchmark())
