"""`dsgdam fleet init` and `dsgdam fleet gate`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, help="Set up a deployment on real devices.")


@app.command("init")
def run_init(
    file: Annotated[Path, typer.Argument(help="The fleet file: experiment, graph and devices.")],
    out: Annotated[
        Path, typer.Option(help="The output directory. Keep it: it contains the CA key.")
    ],
    renew: Annotated[
        bool, typer.Option("--renew", help="Renew all certificates, not only those that are due.")
    ] = False,
) -> None:
    """Write or update a bundle for each device, the operator's bundle, and manifests."""
    from flower_dsgdam.deployment.fleet_file import read_fleet
    from flower_dsgdam.deployment.provision import provision
    from flower_dsgdam.runtime.bundle import MANIFESTS, OPERATOR

    fleet = read_fleet(file)
    result = provision(fleet, out, renew)
    for name, host in fleet.hosts.items():
        message = "written" if host.is_loopback else f"copy it to {name}"
        if name in result.issued_names:
            message = f"new certificate; {message}"
        typer.echo(f"{out / name}: {message if name in result.changed_names else 'unchanged'}")
    for name in result.removed_names:
        typer.echo(f"{out / name}: no longer in the fleet; delete it unless you need its run")
    typer.echo(
        f"{out / OPERATOR}: for `dsgdam status`; it contains the CA key, so keep it on this host"
    )
    typer.echo(f"{out / MANIFESTS}: for systemd, Compose and Kubernetes")


@app.command("gate")
def run_gate(
    directory: Annotated[Path, typer.Argument(help="Contains the SuperLink's certificate.")],
    listen: Annotated[str, typer.Option(help="The address that SuperNodes connect to.")],
) -> None:
    """Forward only SuperNode requests to the SuperLink of the generated Compose file."""
    from flower_dsgdam.deployment.reverse_proxy import serve_proxy
    from flower_dsgdam.runtime.address import Address

    serve_proxy(directory, Address.parse(listen))
