from contextlib import ExitStack

import pytest
import tomli_w

from flower_dsgdam.runtime.address import find_free_addresses
from tests.support.cli import run_cli
from tests.support.namespaces import VirtualBridge


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def bridge(tmp_path):
    with VirtualBridge(tmp_path / "logs") as bridge:
        yield bridge


@pytest.fixture
def devices():
    """Three `[[device]]` tables with free loopback addresses."""
    return [
        {"name": name, "address": address}
        for name, address in zip("abc", find_free_addresses(3), strict=True)
    ]


@pytest.fixture
def init(tmp_path):
    """Runs `dsgdam fleet init` on a file with the given keys."""

    def run_fleet_init(devices, *options, out="fleet", **keys):
        file = tmp_path / "fleet.toml"
        file.write_text(tomli_w.dumps(keys | {"device": devices}))
        return run_cli("fleet", "init", file, "--out", tmp_path / out, *options)

    return run_fleet_init


@pytest.fixture
def write_site_csv():
    """Writes a site's CSV file, in which age and smoking raise the risk."""
    import numpy as np

    def write_site_csv(path, seed, row_count=300):
        generator = np.random.default_rng(seed)
        ages = generator.normal(50 + seed, 12, row_count)
        smokers = generator.random(row_count) < 0.4
        risks = (ages - 60) / 8 + 1.5 * smokers + generator.normal(size=row_count)
        lines = [
            f"P{seed}-{row:05},{age:.1f},{'yes' if smoker else 'no'},{'yes' if risk > 0 else 'no'}"
            for row, (age, smoker, risk) in enumerate(zip(ages, smokers, risks, strict=True))
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\r\n".join(["patient_id,age,smoker,readmitted", *lines]), "utf-8-sig")
        return path

    return write_site_csv


@pytest.fixture
def make_idle_peer():
    """Makes a real peer that listens and connects, but does not train."""
    from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint
    from flower_dsgdam.runtime.bundle import Bundle
    from flower_dsgdam.runtime.peer import Peer
    from flower_dsgdam.runtime.peer_runner import load_bundle_spec

    def make_idle_peer(bundle_directory):
        bundle = Bundle.read(bundle_directory)
        spec, peer_file = load_bundle_spec(bundle, bundle_directory), bundle.peer
        endpoint = PeerEndpoint(
            peer_file.name, peer_file.bind_address, peer_file.addresses, bundle.credentials
        )
        return Peer(spec, spec.load_dataset([peer_file.name]), endpoint, peer_file.run_id)

    return make_idle_peer
