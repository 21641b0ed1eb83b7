"""`dsgdam report`."""

from pathlib import Path
from typing import Annotated

import typer


def run_report(
    run: Annotated[Path, typer.Argument(help="The directory of a finished run.")],
) -> None:
    """Write report.html for a run that has none. A peer skips it to save memory."""
    from flower_dsgdam.report.run import write_report

    typer.echo(write_report(run))
