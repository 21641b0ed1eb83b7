"""`dsgdam predict`."""

import csv
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

FORMULA_PATTERN = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d*$)")
"""Matches the start of a value that a spreadsheet would evaluate as a formula."""


def run_predict(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    file: Annotated[Path, typer.Argument(help="Rows or images in the training data's format.")],
) -> None:
    """Print each row's predicted label as CSV, with a score for binary classification."""
    from flower_dsgdam.storage.saved_model import load_model

    labels, scores = load_model(run).predict(file)
    columns = {"label": [_format_csv_value(label) for label in labels]}
    if scores is not None:
        columns["score"] = [_format_csv_value(score) for score in scores]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))


def _format_csv_value(value: str | float) -> str:
    if isinstance(value, str):
        return f"'{value}" if FORMULA_PATTERN.match(value) else value
    return f"{value:.9g}"
