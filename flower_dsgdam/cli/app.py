"""Registers the commands, and converts errors to a message and an exit status."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from flower_dsgdam.cli import compare, fleet, peer, predict, report, status, topology, train
from flower_dsgdam.cli.options import HYPERPARAMETERS_HELP, add_experiment_options
from flower_dsgdam.errors import InputError, RunError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for name, handler in (("simulate", train.run_simulate), ("launch", train.run_launch_command)):
    app.command(
        name, context_settings={"ignore_unknown_options": True}, epilog=HYPERPARAMETERS_HELP
    )(add_experiment_options(handler))
app.command("compare", context_settings={"ignore_unknown_options": True}, epilog=compare.EPILOG)(
    add_experiment_options(compare.run_compare)
)
app.command("predict")(predict.run_predict)
app.command("topology")(topology.run_topology)
app.add_typer(fleet.app, name="fleet")
app.command("peer")(peer.run_peer)
app.command("status")(status.run_status)
app.command("report")(report.run_report)


def _show_version(requested: bool) -> None:
    if requested:
        typer.echo(version("flower_dsgdam"))
        raise typer.Exit


@app.callback()
def _configure_logging(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Solve a minimax problem across devices that each hold private data, with no server."""
    from flower_dsgdam.report.progress import log_to_console

    log_to_console()


def main() -> None:
    try:
        app(prog_name="dsgdam")
    except (InputError, RunError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
