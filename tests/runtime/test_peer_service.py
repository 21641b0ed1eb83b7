"""`dsgdam peer` and `dsgdam status`, on loopback."""

import json
import re
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest
import typer
from safetensors.torch import load_file
from torch.testing import assert_close

from flower_dsgdam.cli.peer import run_peer
from flower_dsgdam.distributed.backends.grpc.endpoints import get_status
from flower_dsgdam.distributed.backends.grpc.tls import Credentials
from flower_dsgdam.runtime.address import Address
from flower_dsgdam.runtime.bundle import Bundle, read_credentials
from flower_dsgdam.runtime.peer_runner import load_bundle_spec
from flower_dsgdam.runtime.status_server import FINISHED_MESSAGE, serve_status
from flower_dsgdam.storage.run_directory import RunDirectory
from tests.support.cli import CLI_COMMAND, run_cli
from tests.support.namespaces import Process

EXAMPLE = Path(__file__).parents[2] / "deploy" / "fleet.local.toml"


def run_peer_threads(out, names):
    """Run the bundles as threads, and return their exit codes."""

    def get_exit_code(name):
        with pytest.raises(typer.Exit) as exit_info:
            run_peer(out / name)
        return exit_info.value.exit_code

    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(get_exit_code, names))


def test_local_example_completes_with_one_model_and_restart_does_not_retrain(
    init, devices, stack, tmp_path
):
    example = tomllib.loads(EXAMPLE.read_text())
    # test_manifests uses the example's own ports, so this test substitutes free ones.
    pairs = zip(example.pop("device"), devices, strict=True)
    entries = [entry | {"address": free["address"]} for entry, free in pairs]
    assert init(entries, **example).exit_code == 0
    bundles = [tmp_path / "fleet" / entry["name"] for entry in entries]
    peers = [
        Process([*CLI_COMMAND, "peer", bundle], tmp_path / f"{bundle.name}.log")
        for bundle in bundles
    ]
    for process in peers:
        stack.callback(process.kill)
    assert all("complete: 500 steps" in process.assert_exit_code(0) for process in peers)
    first, *others = models = [bundle / "run/model.safetensors" for bundle in bundles]
    for model in others:
        assert_close(load_file(model), load_file(first), atol=0, rtol=0)
    assert RunDirectory(first.parent).read_summary().metrics["test_auc"] > 0.95

    write_time, restart = models[0].stat().st_mtime_ns, run_cli("peer", bundles[0])
    assert (restart.exit_code, models[0].stat().st_mtime_ns) == (0, write_time)
    assert "complete" in restart.stdout


def test_more_steps_continue_the_run_and_other_changes_archive_it(init, devices, tmp_path):
    out, run = tmp_path / "fleet", RunDirectory(tmp_path / "fleet/a/run")
    init(devices[:2], experiment={"steps": 20})
    assert run_peer_threads(out, "ab") == [0, 0]
    first_records = run.open_metrics_log().records[:-1]

    # Only one of the two has a new certificate.
    (out / "a/certificate.pem").unlink()
    init(devices[:2], experiment={"steps": 40})
    assert run_peer_threads(out, "ab") == [0, 0]
    assert run.read_summary().step_count == 40
    assert run.open_metrics_log().records[: len(first_records)] == first_records

    init(devices, experiment={"steps": 20})
    assert run_peer_threads(out, "abc") == [0, 0, 0]
    assert (run.read_summary().worker_count, run.read_summary().step_count) == (3, 20)
    assert RunDirectory(run.path / "earlier/1").read_summary().step_count == 40

    init(devices, experiment={"steps": 20}, run="february")
    assert run_peer_threads(out, "abc") == [0, 0, 0]
    assert RunDirectory(run.path / "earlier/2").read_summary().worker_count == 3

    assert "holds the run of a" in run_cli("peer", out / "b", "--out", run.path).stderr
    assert "is not empty" in run_cli("peer", out / "b", "--out", out).stderr


def test_more_steps_let_an_absent_device_join_a_finished_run(init, devices, tmp_path):
    out = tmp_path / "fleet"
    init(devices, experiment={"steps": 20, "start-timeout": 4})
    assert run_peer_threads(out, "ab") == [3, 3]
    assert run_cli("peer", out / "a").exit_code == 3
    init(devices, experiment={"steps": 60})
    assert run_peer_threads(out, "abc") == [0, 0, 0]

    final_auc = RunDirectory(out / "a/run").read_summary().metrics["test_auc"]
    init(devices, experiment={"steps": 1, "init": "run/earlier/1"})
    assert run_peer_threads(out, "abc") == [0, 0, 0]
    assert RunDirectory(out / "a/run").open_metrics_log().records[0]["test_auc"] == pytest.approx(
        final_auc, abs=1e-3
    )


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_port_in_use_is_reported(init, devices, tmp_path, options):
    init(devices)
    with socket.create_server(("127.0.0.1", Address.parse(devices[0]["address"]).port)):
        result = run_cli("peer", tmp_path / "fleet/a", *options)
    assert result.exit_code == 2
    assert f"{devices[0]['address']}: the port is in use" in result.stderr


def test_check_prints_the_shared_schemas_and_writes_nothing(
    init, devices, write_site_csv, make_idle_peer, tmp_path
):
    data_path = str(write_site_csv(tmp_path / "rows.csv", 0))
    init([device | {"data": data_path} for device in devices], experiment={"label": "readmitted"})
    with make_idle_peer(tmp_path / "fleet/b"):
        result = run_cli("peer", tmp_path / "fleet/a", "--check")
    spec = load_bundle_spec(Bundle.read(tmp_path / "fleet/a"), tmp_path)
    assert result.exit_code == 0
    assert (
        json.loads(re.search(r"^{.*^}", result.stdout, re.M | re.S)[0])
        == spec.load_dataset(["a"]).get_schemas()
    )
    assert "neighbor b: waiting" in result.stdout
    assert "neighbor c: not running" in result.stdout
    assert not (tmp_path / "fleet/a/run").exists()


def test_check_reports_absolute_path_of_missing_file(init, devices, tmp_path):
    init([device | {"data": "rows.csv"} for device in devices])
    result = run_cli("peer", tmp_path / "fleet/a", "--check")
    assert result.exit_code == 2
    assert str(tmp_path / "fleet/a/rows.csv") in result.stderr


def test_check_names_the_option_that_differs_on_a_neighbor(init, devices, make_idle_peer, tmp_path):
    init(devices, experiment={"seed": 1})
    with make_idle_peer(tmp_path / "fleet/b"):
        init(devices, experiment={"seed": 2})
        result = run_cli("peer", tmp_path / "fleet/a", "--check")
    assert result.exit_code == 2
    assert "seed is 2 on a but 1 on b" in result.stderr


def test_bundle_of_another_fleet_is_reported(init, devices, make_idle_peer, tmp_path):
    init(devices, experiment={"start-timeout": 3})
    init(devices, out="other")
    with make_idle_peer(tmp_path / "other/b"):
        for arguments in (["peer", "--check"], ["peer"], ["status"]):
            result = run_cli(*arguments, tmp_path / "fleet/a")
            assert result.exit_code != 0
            assert "its certificate belongs to another fleet" in result.stdout + result.stderr


def test_status_requires_a_certificate_of_the_fleet(init, devices, make_idle_peer, tmp_path):
    init(devices)
    init(devices, out="other")
    trusted, foreign = (read_credentials(tmp_path / out / "operator") for out in ("fleet", "other"))
    with make_idle_peer(tmp_path / "fleet/a"):
        assert get_status(devices[0]["address"], "a", trusted, 30)["name"] == "a"
        with pytest.raises(grpc.RpcError):
            get_status(
                devices[0]["address"],
                "a",
                Credentials(foreign.identity, trusted.root_certificates),
                30,
            )


def test_status_lists_responsive_and_unresponsive_devices(init, devices, tmp_path):
    init([*devices[:2], {"name": "c"}])
    operator = tmp_path / "fleet/operator"
    assert run_cli("status", operator).exit_code == 1
    status = {
        "state": "training",
        "step": 120,
        "steps": 500,
        "steps_per_second": 41.3,
        "metrics": {"test_auc": 0.9},
        "links": {"b": "[/red] it left", "c": "up"},
    }
    with serve_status(Bundle.read(tmp_path / "fleet/a"), status, ""):
        table, json_result = run_cli("status", operator), run_cli("status", operator, "--json")
    assert table.exit_code == json_result.exit_code == 3
    assert re.search(r"a +training +120/500 +41 +test AUC 0.9000 +up: c", table.stdout)
    assert "b: [/red] it left" in table.stdout
    statuses = json.loads(json_result.stdout)["devices"]
    assert statuses["a"] == status | {"name": "a", "answered": True}
    assert (statuses["b"]["state"], statuses["c"]["state"]) == ("not running", "no address")


def test_status_table_refreshes_on_a_terminal_until_sigint(
    init, devices, monkeypatch, stack, tmp_path
):
    init(devices)
    status = {"state": "training", "step": 7, "steps": 9}

    def start_device(_):
        stack.enter_context(serve_status(Bundle.read(tmp_path / "fleet/a"), status, ""))
        clock.sleep = Mock(side_effect=KeyboardInterrupt)

    monkeypatch.setattr("flower_dsgdam.cli.status.time", clock := Mock(sleep=start_device))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    result = run_cli("status", tmp_path / "fleet/operator")
    assert result.exit_code == 3
    assert "7/9" in result.stdout


def test_device_that_starts_after_the_run_gets_the_remedy(init, devices, tmp_path):
    init(devices[:2], experiment={"start-timeout": 3})
    with serve_status(Bundle.read(tmp_path / "fleet/b"), {}, FINISHED_MESSAGE):
        result = run_cli("peer", tmp_path / "fleet/a")
    assert result.exit_code == 1
    assert "b: it has finished this run; increase steps" in result.stderr


def test_health_probe_tracks_the_peer_and_does_not_import_torch(
    init, devices, make_idle_peer, tmp_path
):
    init(devices)
    probe = ["status", tmp_path / "fleet/a", "--health"]
    assert run_cli(*probe).exit_code == 1
    with make_idle_peer(tmp_path / "fleet/a"):
        command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], *probe]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "serving\n"
    assert " torch\n" not in result.stderr
