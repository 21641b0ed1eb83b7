"""Writes a fleet's output directory: the devices' bundles, the operator's, and the manifests."""

from dataclasses import dataclass
from pathlib import Path

from flower_dsgdam.atomic_files import write_atomically
from flower_dsgdam.deployment.certificate_authority import CertificateAuthority
from flower_dsgdam.deployment.fleet_file import Fleet, HostConfig
from flower_dsgdam.deployment.manifests import compose, flower, kubernetes, systemd
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.bundle import (
    MANIFESTS,
    OPERATOR,
    PEER_FILE,
    Bundle,
    OperatorBundle,
    OperatorFile,
    PeerFile,
    write_files,
)


@dataclass(frozen=True)
class ProvisionResult:
    changed_names: list[str]
    """The devices whose bundles were created or modified."""
    issued_names: list[str]
    """The subjects of new certificates."""
    removed_names: list[str]
    """The devices no longer in the fleet file. Their bundles are kept, as they can contain runs."""


def provision(fleet: Fleet, output_directory: Path, renew: bool = False) -> ProvisionResult:
    """Create or update `output_directory`, preserving valid keys and all runs."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out must be a directory, got the file {output_directory}.")
    authority = CertificateAuthority.load_or_create(output_directory, renew)
    bundles, changed_names = {}, []
    for name, host in fleet.hosts.items():
        bundle_directory = output_directory / name
        credentials = authority.get_or_issue_credentials(name, bundle_directory)
        peer_file = _build_peer_file(fleet, host, authority.fingerprint)
        bundles[name] = Bundle(peer_file, fleet.topology, credentials)
        files = bundles[name].build_files() | fleet.source_files
        if fleet.superlink:
            files |= flower.build_supernode_files(host, bundle_directory)
        if changed_files := {
            file_name: content
            for file_name, content in files.items()
            if not _has_content(bundle_directory / file_name, content)
        }:
            write_files(bundle_directory, changed_files)
            changed_names.append(name)

    operator_directory = output_directory / OPERATOR
    addresses = {name: str(host.address or "") for name, host in fleet.hosts.items()}
    credentials = authority.get_or_issue_credentials(OPERATOR, operator_directory)
    OperatorBundle(OperatorFile(addresses=addresses), credentials).write(operator_directory)
    if fleet.superlink:
        flower.write_operator_files(fleet, fleet.superlink, authority, output_directory)
    # The manifests directory is copied to every device, so it must not contain the Secrets.
    secrets = kubernetes.render_secrets(fleet, bundles)
    write_atomically(operator_directory / kubernetes.SECRETS_FILE, secrets, 0o600)
    _write_manifests(fleet, output_directory / MANIFESTS)
    bundle_names = {path.parent.name for path in output_directory.glob(f"*/{PEER_FILE}")}
    removed_names = sorted(bundle_names - fleet.hosts.keys())
    return ProvisionResult(changed_names, authority.issued_names, removed_names)


def _build_peer_file(fleet: Fleet, host: HostConfig, fleet_id: str) -> PeerFile:
    neighbors = (fleet.hosts[name] for name in fleet.topology.neighbors(host.name))
    return PeerFile(
        run_id=f"{fleet_id}/{fleet.run_label}",
        name=host.name,
        bind_address=str(host.bind_address),
        data_is_local=host.data_is_local,
        addresses={
            neighbor.name: str(neighbor.address) for neighbor in neighbors if neighbor.address
        },
        options=host.options,
    )


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _write_manifests(fleet: Fleet, directory: Path) -> None:
    for path in (*directory.glob("systemd/dsgdam-*.service"), *directory.glob(flower.COMPOSE_FILE)):
        path.unlink()
    for name, host in fleet.hosts.items():
        unit_path = directory / "systemd" / f"dsgdam-{name}.service"
        write_atomically(unit_path, systemd.render_unit(host))
    write_atomically(directory / "compose.yaml", compose.render_peers(fleet))
    if fleet.superlink:
        write_atomically(
            directory / flower.COMPOSE_FILE, flower.render_services(fleet, fleet.superlink)
        )
    write_atomically(directory / "kubernetes.yaml", kubernetes.render_workloads(fleet))
