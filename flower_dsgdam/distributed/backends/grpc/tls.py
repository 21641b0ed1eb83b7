"""Keys and certificates. A certificate's only DNS name is the peer's name, not its address."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from ipaddress import ip_address

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CLOCK_SKEW_TOLERANCE = timedelta(days=30)
"""Certificates are backdated: a host without a real-time clock boots with an outdated time."""
YEAR = timedelta(days=365)


class TlsFailure(StrEnum):
    """Why a remote certificate failed verification. The values are messages for users."""

    EXPIRED = "its certificate has expired"
    NOT_YET_VALID = "its certificate is not valid yet according to the local clock"
    UNKNOWN_AUTHORITY = "its certificate belongs to another fleet"
    NAME_MISMATCH = "another device of the fleet has that address"


_TLS_FAILURES_BY_PATTERN = {
    "certificate has expired": TlsFailure.EXPIRED,
    "certificate is not yet valid": TlsFailure.NOT_YET_VALID,
    "CERTIFICATE_VERIFY_FAILED": TlsFailure.UNKNOWN_AUTHORITY,
    "Hostname Verification Check failed": TlsFailure.NAME_MISMATCH,
    "is not in peer certificate": TlsFailure.NAME_MISMATCH,
}
"""gRPC has no codes for TLS failures, only these substrings. The first match applies."""


def classify_tls_error(details: str) -> TlsFailure | None:
    """The TLS failure that a gRPC error's `details` report, if any."""
    for pattern, failure in _TLS_FAILURES_BY_PATTERN.items():
        if pattern in details:
            return failure
    return None


@dataclass(frozen=True)
class Identity:
    """A private key and its certificate, as PEM."""

    key: bytes = field(repr=False)
    certificate: bytes

    @property
    def expires(self) -> datetime:
        return x509.load_pem_x509_certificate(self.certificate).not_valid_after_utc


@dataclass(frozen=True)
class Credentials:
    """A peer's identity and its trusted certificates: an authority's, or its neighbors' own."""

    identity: Identity
    root_certificates: bytes

    def make_server_credentials(self) -> grpc.ServerCredentials:
        pair = (self.identity.key, self.identity.certificate)
        return grpc.ssl_server_credentials([pair], self.root_certificates, require_client_auth=True)

    def make_channel_credentials(self) -> grpc.ChannelCredentials:
        identity = self.identity
        return grpc.ssl_channel_credentials(
            self.root_certificates, identity.key, identity.certificate
        )

    def get_validation_error(self, name: str) -> str | None:
        """Why a peer that trusts the same authority would reject these credentials for `name`."""
        try:
            certificate = x509.load_pem_x509_certificate(self.identity.certificate)
            authority = x509.load_pem_x509_certificate(self.root_certificates)
            key = serialization.load_pem_private_key(self.identity.key, None)
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        except (ValueError, TypeError, x509.ExtensionNotFound):
            return "a key or a certificate is corrupt"
        try:
            certificate.verify_directly_issued_by(authority)
        except (ValueError, InvalidSignature):
            return "the certificate and the authority belong to different fleets"
        if _make_subject_name(name) not in names.value:
            return f"the certificate was not issued to {name}"
        if key.public_key() != certificate.public_key():
            return "the key does not belong to the certificate"
        now = datetime.now(UTC)
        if now > certificate.not_valid_after_utc:
            return f"the certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        if now < certificate.not_valid_before_utc:
            return f"the certificate is not valid yet: the local date is {now:%Y-%m-%d}"
        return None


def make_authority(name: str, lifetime: timedelta = 20 * YEAR) -> Identity:
    key_usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    key, public_key = make_key()
    extensions = [x509.BasicConstraints(True, 0), key_usage]
    return Identity(key, _sign_certificate(name, public_key, key, None, lifetime, extensions))


def make_identity(
    name: str, authority: Identity | None, lifetime: timedelta = 2 * YEAR, hosts: Sequence[str] = ()
) -> Identity:
    """An identity signed by `authority`, or self-signed. It is valid for `hosts`, or `name`."""
    key, public_key = make_key()
    signer, issuer = (authority.key, authority.certificate) if authority else (key, None)
    extensions = _build_peer_extensions(name, hosts)
    return Identity(key, _sign_certificate(name, public_key, signer, issuer, lifetime, extensions))


def make_key() -> tuple[bytes, bytes]:
    """A private key and its public key, as PEM."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def issue_certificate(name: str, public_key: bytes, authority: Identity) -> bytes:
    """A certificate for a peer that generated its own key pair."""
    extensions = _build_peer_extensions(name, ())
    return _sign_certificate(
        name, public_key, authority.key, authority.certificate, YEAR, extensions
    )


def _build_peer_extensions(name: str, hosts: Sequence[str]) -> list[x509.ExtensionType]:
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return [
        x509.BasicConstraints(False, None),
        x509.ExtendedKeyUsage(usages),
        x509.SubjectAlternativeName(map(_make_subject_name, hosts or [name])),
    ]


def _make_subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _sign_certificate(
    name: str,
    public_key: bytes,
    signing_key: bytes,
    issuer: bytes | None,
    lifetime: timedelta,
    extensions: Sequence[x509.ExtensionType],
) -> bytes:
    key = serialization.load_pem_public_key(public_key)
    signer = serialization.load_pem_private_key(signing_key, None)
    assert isinstance(key, ec.EllipticCurvePublicKey)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    subject = issuer_name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    if issuer:
        issuer_name = x509.load_pem_x509_certificate(issuer).subject
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name,
        subject,
        key,
        x509.random_serial_number(),
        now - CLOCK_SKEW_TOLERANCE,
        now + lifetime,
    )
    # From Python 3.13 on, HTTPS clients such as Flower's require these identifiers.
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
