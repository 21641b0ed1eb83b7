"""Bundles of release 0.1.0 run as peers on loopback, and continue their run."""

import shutil
import tomllib

import pytest

from tests.compatibility.cases import DEVICE_NAMES, select_cases
from tests.compatibility.file_keys import assert_run_has_format_1_keys
from tests.compatibility.stored_runs import (
    FIXTURES,
    assert_resumed_as_released,
    materialize_fixture,
    read_json,
)


def read_toml(path):
    return tomllib.loads(path.read_text())


def test_peers_continue_stored_run(tmp_path):
    run = materialize_fixture("fleet", tmp_path)
    run.resume()
    assert_resumed_as_released(run)
    assert_run_has_format_1_keys(run)


@pytest.mark.parametrize("name", select_cases("fleet"))
def test_peers_continue_stored_run_after_fleet_init(name, tmp_path):
    run = materialize_fixture(name, tmp_path)
    certificates = {path: path.read_bytes() for path in run.directory.rglob("*.pem")}
    run.init_fleet()
    assert {path: path.read_bytes() for path in certificates} == certificates
    run.resume()
    assert_resumed_as_released(run)


def test_new_fleet_writes_format_1_keys(tmp_path):
    run = materialize_fixture("fleet_custom_method", tmp_path)
    shutil.rmtree(run.directory)
    run.init_fleet()
    run.run_peers()
    assert_run_has_format_1_keys(run)

    stored_directory, device = FIXTURES / run.name, DEVICE_NAMES[0]
    for file in (f"{device}/peer.toml", "operator/operator.toml"):
        actual, stored = read_toml(run.directory / file), read_toml(stored_directory / file)
        assert actual["format"] > 1 or actual.keys() == stored.keys(), file

    origin, stored_origin = (
        read_json(directory / device / "run/origin.json")
        for directory in (run.directory, stored_directory)
    )
    if origin["format"] == 1:
        # A new option adds its key within format 1.
        option_keys = read_toml(run.directory / device / "peer.toml")["experiment"].keys()
        assert stored_origin.keys() <= origin.keys() <= stored_origin.keys() | option_keys
