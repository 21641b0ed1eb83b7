from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from flower_dsgdam.deployment.certificate_authority import CertificateAuthority
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, make_identity
from flower_dsgdam.runtime.bundle import (
    Bundle,
    build_credential_files,
    read_credentials,
    write_files,
)
from tests.support.cli import run_cli


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replace_certificate(output_directory, name, days):
    """Issue a certificate for `name` that expires in `days` days."""
    authority = CertificateAuthority.load_or_create(output_directory, False).identity
    identity = make_identity(name, authority, timedelta(days))
    write_files(
        output_directory / name,
        build_credential_files(Credentials(identity, authority.certificate)),
    )


def test_bundle_has_a_unique_key_and_no_other_devices_private_values(init, tmp_path):
    devices = [
        {"name": name, "address": f"{name}.example", "data": f"/{name}-rows.csv"} for name in "abc"
    ]
    init(devices, topology="line", superlink="hub.example")
    output_directory = tmp_path / "fleet"
    key_files = {
        path: data for path, data in read_files(output_directory).items() if b"PRIVATE KEY" in data
    }
    assert len(set(key_files.values())) == len(key_files) == 3 * 2 + 3
    assert not any("manifests" in path.parts for path in key_files)
    for path in (*key_files, output_directory / "operator/kubernetes-secrets.yaml"):
        assert path.stat().st_mode & 0o077 == 0
    bundle_content = b"".join(read_files(output_directory / "a").values())
    assert key_files[output_directory / "operator/authority-key.pem"] not in bundle_content
    assert b"b.example" in bundle_content
    assert b"c.example" not in bundle_content
    assert b"b-rows" not in bundle_content


def test_init_is_idempotent(init, devices, tmp_path):
    init(devices, superlink="localhost")
    before = read_files(tmp_path / "fleet")
    assert init(devices, superlink="localhost").stdout.count("unchanged") == 3
    assert read_files(tmp_path / "fleet") == before


def test_adding_and_removing_a_device_preserves_keys_and_runs(init, devices, tmp_path):
    output_directory = tmp_path / "fleet"
    init(devices[:2])
    write_files(output_directory / "a/run", {"summary.json": b"{}"})
    before = read_credentials(output_directory / "a")
    assert init(devices).stdout.count("new certificate") == 1
    assert read_credentials(output_directory / "a") == before
    assert read_credentials(output_directory / "c").root_certificates == before.root_certificates
    assert set(Bundle.read(output_directory / "a").peer.addresses) == {"b", "c"}

    assert "a: no longer in the fleet" in init(devices[1:]).stdout
    assert (output_directory / "a/run/summary.json").exists()
    assert not (output_directory / "manifests/systemd/dsgdam-a.service").exists()


def test_certificates_are_renewed_when_due_or_on_request(init, devices, tmp_path):
    output_directory = tmp_path / "fleet"
    init(devices)
    root_certificates = read_credentials(output_directory / "a").root_certificates
    replace_certificate(output_directory, "b", days=30)
    assert "expires on" in run_cli("status", output_directory / "b").stderr
    assert [line for line in init(devices).stdout.splitlines() if "new certificate" in line] == [
        f"{output_directory / 'b'}: new certificate; written"
    ]
    assert init(devices, "--renew").stdout.count("new certificate") == 3
    assert Bundle.read(output_directory / "b").credentials.root_certificates == root_certificates


def test_certificates_are_backdated_for_clock_skew(init, devices, tmp_path):
    init(devices)
    for file in ("certificate.pem", "authority.pem"):
        certificate = x509.load_pem_x509_certificate((tmp_path / "fleet/a" / file).read_bytes())
        assert certificate.not_valid_before_utc < datetime.now(UTC) - timedelta(days=29)


def test_expired_certificate_is_reported_and_init_renews_it(init, devices, tmp_path):
    init(devices)
    replace_certificate(tmp_path / "fleet", "a", days=-1)
    result = run_cli("peer", tmp_path / "fleet/a")
    assert result.exit_code == 2
    assert "the certificate expired on" in result.stderr
    init(devices)
    assert run_cli("peer", tmp_path / "fleet/a", "--check").exit_code == 0


def test_missing_authority_key_is_an_error_and_changes_nothing(init, devices, tmp_path):
    init(devices)
    (tmp_path / "fleet/operator/authority-key.pem").unlink()
    before, result = read_files(tmp_path / "fleet"), init(devices)
    assert result.exit_code == 2
    assert "authority's key" in result.stderr
    assert read_files(tmp_path / "fleet") == before


@pytest.mark.parametrize(
    ("source", "file", "message"),
    [
        ("other/a/authority.pem", "authority.pem", "different fleets"),
        ("fleet/b/certificate.pem", "certificate.pem", "not issued to a"),
        ("fleet/b/key.pem", "key.pem", "key does not belong"),
        ("fleet.toml", "key.pem", "corrupt"),
    ],
)
def test_mismatched_credential_file_is_reported(init, devices, tmp_path, source, file, message):
    init(devices)
    init(devices, out="other")
    (tmp_path / "fleet/a" / file).write_bytes((tmp_path / source).read_bytes())
    result = run_cli("peer", tmp_path / "fleet/a")
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("directory", "message"),
    [
        ("fleet", "all bundles of a fleet"),
        ("fleet/operator", "operator's bundle"),
        ("x", "Cannot read"),
    ],
)
def test_peer_rejects_a_directory_that_is_not_a_device_bundle(
    init, devices, tmp_path, directory, message
):
    init(devices)
    result = run_cli("peer", tmp_path / directory)
    assert result.exit_code == 2
    assert message in result.stderr


def test_world_readable_key_is_restricted_on_read(init, devices, tmp_path):
    init(devices)
    (key := tmp_path / "fleet/a/key.pem").chmod(0o644)
    Bundle.read(key.parent)
    assert key.stat().st_mode & 0o777 == 0o600
