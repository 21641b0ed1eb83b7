"""The wall time of CLI commands, including startup, against `python -c "import torch"`."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.loading import write_table
from benchmarks.timing import (
    BenchmarkResult,
    Repeat,
    make_overhead_result,
    make_repeat,
    print_results,
    time_interleaved,
)

TARGETS_BY_COMMAND = {
    "--help": 0.3,
    "topology torus --workers 100": None,
    "simulate": None,
    "simulate --data 100000-rows.csv": None,
    "launch --data 100000-rows.csv --workers 4": None,
    "predict run 100000-rows.csv": None,
    "report run": None,
}


def run_benchmark() -> Iterator[BenchmarkResult]:
    with TemporaryDirectory() as directory:

        def make_python_repeat(*arguments: str) -> Repeat:
            command = [sys.executable, *arguments]
            return make_repeat(
                lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True)
            )

        write_table(Path(directory, "100000-rows.csv"), 100_000)
        make_cli_repeat = partial(make_python_repeat, "-m", "flower_dsgdam")
        make_cli_repeat("simulate", "--data", "100000-rows.csv", "--out", "run")(1)
        candidates = [make_cli_repeat(*command.split()) for command in TARGETS_BY_COMMAND]
        candidates.append(make_python_repeat("-c", "import torch"))
        *times, import_time = time_interleaved(candidates, [1] * len(candidates), round_count=3)
    for (command, target), time in zip(TARGETS_BY_COMMAND.items(), times, strict=True):
        yield make_overhead_result(
            f"`dsgdam {command}`, against importing torch", time, import_time, "ms", target
        )


if __name__ == "__main__":
    print_results(run_benchmark())
