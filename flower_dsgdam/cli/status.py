"""`dsgdam status`."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from flower_dsgdam.cli.train import EXIT_STATUS
from flower_dsgdam.runtime.peer_status import PeerState
from flower_dsgdam.storage.summary import RunStatus

REFRESH_INTERVAL_SECONDS = 1.0


def run_status(
    bundle: Annotated[
        Path,
        typer.Argument(help="The operator's bundle, or a device's for it and its neighbors."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, once.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Do not refresh the table.")] = False,
    health: Annotated[
        bool, typer.Option("--health", help="Only query this device's gRPC health service.")
    ] = False,
) -> None:
    """Show each device's step, throughput, metrics and links."""
    from rich.console import Console
    from rich.live import Live

    from flower_dsgdam.deployment.status import STATUS_FORMAT, StatusClient, check_health
    from flower_dsgdam.deployment.status_table import render_status_table
    from flower_dsgdam.runtime.bundle import Bundle

    if health:
        check_health(Bundle.read(bundle))
        typer.echo("serving")
        return

    client, console = StatusClient.from_directory(bundle), Console()
    statuses = client.get_all_statuses()
    if as_json:
        devices = {name: status.to_stored() for name, status in statuses.items()}
        typer.echo(json.dumps({"format": STATUS_FORMAT, "devices": devices}, indent=2))
    elif not console.is_terminal:
        Console(width=200).print(render_status_table(statuses))
    else:
        with (
            Live(render_status_table(statuses), console=console) as live,
            suppress(KeyboardInterrupt),
        ):
            while not once:
                time.sleep(REFRESH_INTERVAL_SECONDS)
                live.update(render_status_table(statuses := client.get_all_statuses()))
    queried = (status for status in statuses.values() if status.state is not PeerState.NO_ADDRESS)
    healthy = [status.is_healthy for status in queried]
    if not all(healthy):
        raise typer.Exit(EXIT_STATUS[RunStatus.PARTIAL if any(healthy) else RunStatus.FAILED])
