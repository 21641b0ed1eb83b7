"""A Compose file for a SuperLink and SuperNodes, with TLS and node authentication."""

from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flower_dsgdam.deployment.certificate_authority import CertificateAuthority
from flower_dsgdam.deployment.fleet_file import Fleet, HostConfig
from flower_dsgdam.deployment.manifests import compose, service
from flower_dsgdam.runtime.address import CONTROL_ADDRESS, Address
from flower_dsgdam.runtime.bundle import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    OPERATOR,
    build_credential_files,
    write_files,
)

COMPOSE_FILE = "compose.flower.yaml"
NODE_KEY_FILE, NODE_CONFIG_FILE = "supernode-key.pem", "supernode.toml"
FIRST_RUNTIME_PORT = 9094
"""A SuperNode's loopback API port. Each gets a different one, so that several can share a host."""


def render_services(fleet: Fleet, superlink: Address) -> str:
    mount_point = service.BUNDLES_DIRECTORY / "superlink"
    command = [
        "flower-superlink",
        f"--host={CONTROL_ADDRESS.host}",
        f"--port={CONTROL_ADDRESS.port}",
        f"--ssl-ca-certfile={mount_point / AUTHORITY_FILE}",
        f"--ssl-certfile={mount_point / CERTIFICATE_FILE}",
        f"--ssl-keyfile={mount_point / KEY_FILE}",
        "--enable-supernode-auth",
        f"--database={service.STATE_DIRECTORY / 'superlink.db'}",
        "--disable-runtime-dependency-installation",
    ]
    mounts = {f"../{OPERATOR}/superlink": str(mount_point)}
    wildcard_address = Address("::" if ":" in superlink.host else "0.0.0.0", superlink.port)
    bind_address = superlink if superlink.is_loopback else wildcard_address
    proxy_command = ["dsgdam", "fleet", "gate", str(mount_point), f"--listen={bind_address}"]
    services = {
        "superlink": compose.build_container(fleet.image, command, mounts),
        "gate": compose.build_container(fleet.image, proxy_command, mounts),
    }
    for port, (name, host) in enumerate(fleet.hosts.items(), FIRST_RUNTIME_PORT):
        bundle = service.BUNDLES_DIRECTORY / name
        command = [
            "flower-supernode",
            f"--superlink={superlink}",
            f"--root-certificates={bundle / AUTHORITY_FILE}",
            f"--auth-supernode-private-key={bundle / NODE_KEY_FILE}",
            f"--node-config={bundle / NODE_CONFIG_FILE}",
            f"--port={port}",
        ]
        services[f"supernode-{name}"] = compose.build_host_container(host, command)
    return compose.render_project(f"dsgdam-{fleet.name}-flower", services)


def build_supernode_files(host: HostConfig, bundle_directory: Path) -> dict[str, bytes]:
    """A bundle's SuperNode files. An existing key is kept, since the SuperLink registered it."""
    config = {"name": host.name, "listen": str(host.bind_address), "device": host.options["device"]}
    if host.address:
        config["address"] = str(host.address)
    for key in ("data", "test") if host.data_is_local else ():
        if path := host.options.get(key):
            config[key] = (
                str(service.BUNDLES_DIRECTORY / host.name / path) if key in host.paths else path
            )
    files = {NODE_CONFIG_FILE: tomli_w.dumps(config).encode()}
    if not (bundle_directory / NODE_KEY_FILE).exists():
        files[NODE_KEY_FILE] = ec.generate_private_key(ec.SECP384R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
    return files


def write_operator_files(
    fleet: Fleet, superlink: Address, authority: CertificateAuthority, output_directory: Path
) -> None:
    """Write the SuperLink's certificate, and a FLWR_HOME with the connection and node keys."""
    operator_directory = output_directory.absolute() / OPERATOR
    hosts = list(dict.fromkeys([superlink.host, CONTROL_ADDRESS.host]))
    credentials = authority.get_or_issue_credentials(
        "superlink", operator_directory / "superlink", hosts
    )
    write_files(operator_directory / "superlink", build_credential_files(credentials))

    connection = {
        "address": str(CONTROL_ADDRESS),
        "root-certificates": str(operator_directory / AUTHORITY_FILE),
    }
    config = {"superlink": {"default": "fleet", "fleet": connection}}
    files = {"config.toml": tomli_w.dumps(config).encode()}
    for name in fleet.hosts:
        key = serialization.load_ssh_private_key(
            (output_directory / name / NODE_KEY_FILE).read_bytes(), None
        )
        files[f"{name}.pub"] = key.public_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
    write_files(operator_directory / "flower", files)
