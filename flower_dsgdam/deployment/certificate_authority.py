"""A fleet's certificate authority. Its key is stored only in the operator's directory."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from flower_dsgdam.distributed.backends.grpc.tls import (
    YEAR,
    Credentials,
    Identity,
    make_authority,
    make_identity,
)
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.bundle import AUTHORITY_FILE, OPERATOR, read_credentials, write_files

AUTHORITY_KEY_FILE = "authority-key.pem"
RENEW_BEFORE_EXPIRY = YEAR


@dataclass
class CertificateAuthority:
    identity: Identity
    renew_all: bool
    issued_names: list[str] = field(default_factory=list)
    """The subjects of the certificates that this object has issued."""

    @classmethod
    def load_or_create(cls, output_directory: Path, renew_all: bool) -> "CertificateAuthority":
        """Creates an authority only if `output_directory` contains no bundle."""
        directory = output_directory / OPERATOR
        if not any(output_directory.glob(f"*/{AUTHORITY_FILE}")):
            created = make_authority(f"fleet-{secrets.token_hex(8)}")
            write_files(
                directory, {AUTHORITY_KEY_FILE: created.key, AUTHORITY_FILE: created.certificate}
            )
        with suppress(OSError, ValueError):
            identity = Identity(
                (directory / AUTHORITY_KEY_FILE).read_bytes(),
                (directory / AUTHORITY_FILE).read_bytes(),
            )
            # A test certificate verifies only if the key matches the authority's certificate.
            test_credentials = Credentials(make_identity("test", identity), identity.certificate)
            if not test_credentials.get_validation_error("test"):
                return cls(identity, renew_all)
        raise InputError(
            f"{output_directory} contains bundles, but their authority's key in {directory} is "
            "missing or corrupt; restore that directory, or create a new fleet with another --out."
        )

    @property
    def fingerprint(self) -> str:
        """The fleet's unique ID."""
        return sha256(self.identity.certificate).hexdigest()[:16]

    def get_or_issue_credentials(
        self, name: str, directory: Path, hosts: Sequence[str] = ()
    ) -> Credentials:
        """Reuses the credentials in `directory` unless they are invalid or due for renewal."""
        with suppress(InputError):
            stored = Credentials(read_credentials(directory).identity, self.identity.certificate)
            if (
                not self.renew_all
                and not any(map(stored.get_validation_error, hosts or [name]))
                and stored.identity.expires > datetime.now(UTC) + RENEW_BEFORE_EXPIRY
            ):
                return stored
        self.issued_names.append(name)
        identity = make_identity(name, self.identity, hosts=hosts)
        return Credentials(identity, self.identity.certificate)
