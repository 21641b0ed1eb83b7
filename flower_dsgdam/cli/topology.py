"""`dsgdam topology`: inspect a graph before training on it."""

from pathlib import Path
from typing import Annotated

import typer


def run_topology(
    name_or_file: Annotated[
        str,
        typer.Argument(help="ring, line, torus, random, complete, star, exponential, or a file."),
    ],
    workers: Annotated[
        int | None, typer.Option(help="The number of workers.", show_default="the file's, or 10")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the random graph.")] = 0,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Plot the graph to this file.")
    ] = None,
) -> None:
    """Show a graph's degrees, diameter and spectral gap."""
    from flower_dsgdam.report.topology_summary import summarize_topology
    from flower_dsgdam.topology import make_topology

    graph = make_topology(name_or_file, workers, seed)
    summary = summarize_topology(graph)
    if picture is not None:
        from flower_dsgdam.report.topology_plot import save_topology_plot

        save_topology_plot(graph, picture)
        summary["picture"] = str(picture)
    for label, value in summary.items():
        typer.echo(f"{label:<18}{value}")
