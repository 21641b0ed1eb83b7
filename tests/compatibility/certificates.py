"""Issues certificates in the form that release 0.1.0 did, as no private key is committed."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_NAME = "fleet-fixture"


def issue_certificates(fleet_directory, device_names):
    """Write the keys and certificates of the devices and the operator."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    key_usage = x509.KeyUsage(*[False] * 5, True, True, False, False)  # Signs certificates, CRLs.
    extensions = [x509.BasicConstraints(True, 0), key_usage]
    authority = _sign_certificate(AUTHORITY_NAME, authority_key, authority_key, 20, extensions)
    _write_key(fleet_directory / "operator/authority-key.pem", authority_key)

    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    for name in (*device_names, "operator"):
        key = ec.generate_private_key(ec.SECP256R1())
        extensions = [
            x509.BasicConstraints(False, None),
            x509.ExtendedKeyUsage(usages),
            x509.SubjectAlternativeName([x509.DNSName(name)]),
        ]
        certificate = _sign_certificate(name, key, authority_key, 2, extensions)
        _write_key(fleet_directory / name / "key.pem", key)
        (fleet_directory / name / "certificate.pem").write_bytes(certificate)
        (fleet_directory / name / "authority.pem").write_bytes(authority)


def compute_fleet_fingerprint(fleet_directory):
    """The prefix of `fleet` in peer.toml and of `run` in origin.json."""
    return sha256((fleet_directory / "operator/authority.pem").read_bytes()).hexdigest()[:16]


def _sign_certificate(name, key, authority_key, lifetime_years, extensions):
    issuer, subject = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
        for common_name in (AUTHORITY_NAME, name)
    )
    now = datetime.now(UTC)
    validity = now - timedelta(days=30), now + timedelta(days=365 * lifetime_years)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), *validity
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _write_key(path, key):
    path.touch(mode=0o600)
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
