"""`dsgdam compare`."""

import logging
from pathlib import Path
from typing import Any

import typer

from flower_dsgdam.cli.train import EXIT_STATUS, make_output_directory
from flower_dsgdam.errors import InputError
from flower_dsgdam.storage.summary import RunStatus

log = logging.getLogger(__name__)

EPILOG = (
    "An option overrides the file's value in every panel and curve. --seeds N, --metric, --title "
    "and the hyperparameters of the methods and the problem are also options."
)


def run_compare(file: Path | None, options: dict[str, Any]) -> None:
    """Simulate the algorithms, hyperparameters and seeds of a file, and write one report."""
    from flower_dsgdam.config.options import read_toml
    from flower_dsgdam.experiments import comparison
    from flower_dsgdam.report.summary_table import render_text_table

    if file is None or not (file_options := read_toml(file)):
        raise InputError("There is nothing to compare; specify a file with a [[curve]] per method.")
    if "out" not in file_options | options:
        options = options | {"out": make_output_directory()}
    result = comparison.compare(file, **options)
    typer.echo(render_text_table(result.runs, result.metric, result.tuned))
    if result.report:
        log.info("Report: %s", result.report)
    if not result.complete:
        log.warning("The comparison was interrupted, so it includes only the finished runs.")
        raise typer.Exit(EXIT_STATUS[RunStatus.PARTIAL])
