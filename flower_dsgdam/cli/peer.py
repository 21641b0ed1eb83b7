"""`dsgdam peer`: one device of a fleet."""

from pathlib import Path
from typing import Annotated

import typer

from flower_dsgdam.cli.train import EXIT_STATUS, print_summary_and_exit
from flower_dsgdam.storage.summary import RunStatus


def run_peer(
    bundle: Annotated[Path, typer.Argument(help="This device's bundle from `fleet init`.")],
    out: Annotated[
        Path | None, typer.Option(help="The run directory.", show_default="BUNDLE/run")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Do not train. Verify the data, certificate, port and neighbors, and print "
            "the data schema that the device would send.",
        ),
    ] = False,
    stay: Annotated[
        bool,
        typer.Option(
            "--stay",
            help="Keep serving status requests and probes after the run finishes or fails "
            "permanently.",
        ),
    ] = False,
) -> None:
    """Run one device of a fleet. After a restart it resumes automatically."""
    from flower_dsgdam.deployment.preflight import run_preflight_checks
    from flower_dsgdam.runtime.bundle import Bundle
    from flower_dsgdam.runtime.peer_runner import load_bundle_spec
    from flower_dsgdam.runtime.peer_service import run_bundle

    if not check:
        outcome = run_bundle(bundle, out, stay)
        print_summary_and_exit(outcome.summary, outcome.metric_specs, outcome.run_directory)
    loaded_bundle, has_warning = Bundle.read(bundle), False
    for result in run_preflight_checks(load_bundle_spec(loaded_bundle, bundle), loaded_bundle):
        typer.echo(f"{result.subject}: {result.message}")
        has_warning |= result.is_warning
    raise typer.Exit(EXIT_STATUS[RunStatus.PARTIAL if has_warning else RunStatus.COMPLETE])
