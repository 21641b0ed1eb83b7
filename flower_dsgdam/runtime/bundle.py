"""A bundle: the directory with one peer's options, graph and credentials."""

import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from flower_dsgdam.atomic_files import write_atomically
from flower_dsgdam.config.options import read_toml
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, Identity
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.topology import Topology

log = logging.getLogger(__name__)

BUNDLE_FORMAT = 1
PEER_FILE, TOPOLOGY_FILE = "peer.toml", "topology.json"
KEY_FILE, CERTIFICATE_FILE, AUTHORITY_FILE = "key.pem", "certificate.pem", "authority.pem"
OPERATOR_FILE = "operator.toml"
OPERATOR, MANIFESTS = "operator", "manifests"
"""The directories next to the devices' bundles."""
EXPIRY_WARNING_PERIOD = timedelta(days=60)

SchemaT = TypeVar("SchemaT", bound=Schema)


class PeerFile(Schema):
    format_version: int = stored_as("format", default=BUNDLE_FORMAT)
    run_id: str = stored_as("fleet")
    """Distinguishes runs that have the same options."""
    name: str = stored_as("name")
    bind_address: str = stored_as("listen")
    data_is_local: bool = stored_as("own-data")
    """True if the data belongs to this peer, and false if all peers partition one dataset."""
    addresses: dict[str, str] = stored_as("addresses")
    options: dict[str, Any] = stored_as("experiment")


class OperatorFile(Schema):
    format_version: int = stored_as("format", default=BUNDLE_FORMAT)
    addresses: dict[str, str] = stored_as("addresses")
    """By device name. A device that accepts no connections has the empty string."""


@dataclass(frozen=True)
class Bundle:
    peer: PeerFile
    topology: Topology
    credentials: Credentials

    def build_files(self) -> dict[str, bytes]:
        return build_credential_files(self.credentials) | {
            TOPOLOGY_FILE: self.topology.to_json().encode(),
            PEER_FILE: tomli_w.dumps(self.peer.to_stored()).encode(),
        }

    def write(self, directory: Path) -> None:
        write_files(directory, self.build_files())

    @classmethod
    def read(cls, directory: Path) -> "Bundle":
        if (directory / OPERATOR / OPERATOR_FILE).exists():
            raise InputError(f"{directory} contains all bundles of a fleet; specify one of them.")
        if (directory / OPERATOR_FILE).exists():
            raise InputError(f"{directory} is the operator's bundle; specify a device's.")
        peer = _read_versioned_toml(directory / PEER_FILE, PeerFile)
        topology = Topology.from_json(_read_file(directory / TOPOLOGY_FILE))
        return cls(peer, topology, _read_valid_credentials(directory, peer.name))


@dataclass(frozen=True)
class OperatorBundle:
    """Authorizes status requests to every device. No peer accepts it as a neighbor."""

    operator: OperatorFile
    credentials: Credentials

    def write(self, directory: Path) -> None:
        content = tomli_w.dumps(self.operator.to_stored()).encode()
        write_files(directory, build_credential_files(self.credentials) | {OPERATOR_FILE: content})

    @classmethod
    def read(cls, directory: Path) -> "OperatorBundle":
        operator = _read_versioned_toml(directory / OPERATOR_FILE, OperatorFile)
        return cls(operator, _read_valid_credentials(directory, OPERATOR))


def build_credential_files(credentials: Credentials) -> dict[str, bytes]:
    return {
        KEY_FILE: credentials.identity.key,
        CERTIFICATE_FILE: credentials.identity.certificate,
        AUTHORITY_FILE: credentials.root_certificates,
    }


def write_files(directory: Path, files: dict[str, bytes]) -> None:
    """A file whose name ends in `KEY_FILE` gets mode 0600."""
    for name, content in files.items():
        write_atomically(
            directory / name, content, mode=0o600 if name.endswith(KEY_FILE) else 0o666
        )


def read_credentials(directory: Path) -> Credentials:
    identity = Identity(_read_file(directory / KEY_FILE), _read_file(directory / CERTIFICATE_FILE))
    return Credentials(identity, _read_file(directory / AUTHORITY_FILE))


def _read_valid_credentials(directory: Path, name: str) -> Credentials:
    credentials = read_credentials(directory)
    if reason := credentials.get_validation_error(name):
        raise InputError(
            f"In {directory}, {reason}; check the clock, or run `dsgdam fleet init` again and "
            "copy the entire bundle."
        )
    if (expires := credentials.identity.expires) < datetime.now(UTC) + EXPIRY_WARNING_PERIOD:
        log.warning("The certificate expires on %s; run `dsgdam fleet init` again.", expires.date())
    _restrict_key_permissions(directory / KEY_FILE)
    return credentials


def _restrict_key_permissions(key: Path) -> None:
    """Copying a bundle through an archive or a USB drive can lose the file mode."""
    key_stat = key.stat()
    # Another user's key can be group-readable, which is how Kubernetes mounts a Secret.
    if key_stat.st_mode & (0o077 if key_stat.st_uid == os.geteuid() else 0o007):
        try:
            key.chmod(0o600)
        except OSError:
            log.warning("Other users can read %s; run chmod 600 on it.", key)
        else:
            log.warning("Other users could read %s; its mode is now 0600.", key)


def _read_versioned_toml(path: Path, schema_class: type[SchemaT]) -> SchemaT:
    _read_file(path)  # Its errors give the remedy for a bundle.
    values = read_toml(path)
    if values.get("format") != BUNDLE_FORMAT:
        raise InputError(f"{path.parent} was written by a newer flower_dsgdam; upgrade to run it.")
    return schema_class.parse(values, path)


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError as error:
        raise InputError(
            f"Cannot read {path} (permission denied); make this user the bundle's owner."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot read {path} ({error.strerror}); specify the directory of a complete bundle."
        ) from error
