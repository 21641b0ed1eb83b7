"""`dsgdam simulate` and `dsgdam launch`."""

import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.storage.summary import RunStatus, RunSummary

if TYPE_CHECKING:
    from flower_dsgdam.runtime.simulator import Result
    from flower_dsgdam.training.callbacks import Callback
    from flower_dsgdam.training.run_spec import RunSpec

log = logging.getLogger(__name__)

EXIT_STATUS = {RunStatus.COMPLETE: 0, RunStatus.FAILED: 1, RunStatus.PARTIAL: 3}


def run_simulate(file: Path | None, options: dict[str, Any]) -> None:
    """Train with all workers in one process."""
    from flower_dsgdam.runtime.simulator import run_simulation

    _run_training(run_simulation, file, options)


def run_launch_command(file: Path | None, options: dict[str, Any]) -> None:
    """Train with a process for each worker, over gRPC with mutual TLS."""
    from flower_dsgdam.runtime.launcher import run_launch

    _run_training(run_launch, file, options)


def _run_training(
    run: "Callable[[RunSpec, Sequence[Callback]], Result]",
    file: Path | None,
    options: dict[str, Any],
) -> None:
    from flower_dsgdam.config.options import read_options
    from flower_dsgdam.report.progress import ProgressCallback
    from flower_dsgdam.runtime.resume import load_run_spec

    all_options = (read_options(file) if file else {}) | options
    if "out" not in all_options and "resume" not in all_options:
        options = options | {"out": make_output_directory()}
    spec = load_run_spec(file, options)
    with ProgressCallback(spec.config.steps, spec.problem.metric_specs) as progress:
        result = run(spec, [progress])
    summary = RunSummary.from_stored(result.summary)
    print_summary_and_exit(summary, spec.problem.metric_specs, Path(str(spec.config.out)))


def make_output_directory() -> str:
    """Return an unused timestamped path. The run creates the directory."""
    stem = f"runs/{datetime.now():%Y-%m-%d-%H%M%S}"
    names = (f"{stem}-{suffix}" if suffix > 1 else stem for suffix in count(1))
    return next(name for name in names if not Path(name).exists())


def print_summary_and_exit(
    summary: RunSummary, metric_specs: Sequence[MetricSpec], run_directory: Path
) -> NoReturn:
    """Print `summary`, and exit with the exit status of its `RunStatus`."""
    from flower_dsgdam.report.progress import format_summary

    for warning in summary.warnings:
        log.info("%s", warning)
    typer.echo(format_summary(summary, metric_specs), err=summary.failed)
    log.info("Run directory: %s", run_directory)
    raise typer.Exit(EXIT_STATUS[summary.status])
