"""After which outcomes `dsgdam peer --stay` serves its status, and after which it exits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from flower_dsgdam.deployment.status import StatusClient
from flower_dsgdam.runtime import status_server
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.runtime.peer_service import INVALID_INPUT_REASON, run_bundle
from tests.support.cli import run_cli


@pytest.fixture
def served_statuses(monkeypatch):
    """The status that each peer serves after its run. The peer stops after one request."""
    statuses, serve_status = {}, status_server.serve_status

    @contextmanager
    def stop_immediately(stop):
        stop()
        yield

    @contextmanager
    def serve_and_query(bundle, *arguments):
        with serve_status(bundle, *arguments):
            name = bundle.peer.name
            statuses[name] = StatusClient.from_bundle(bundle).request_status(name).to_stored()
            yield

    monkeypatch.setattr(status_server, "handle_stop_signals", stop_immediately)
    monkeypatch.setattr(status_server, "serve_status", serve_and_query)
    return statuses


def test_diverged_peer_serves_its_reason(init, devices, served_statuses, tmp_path):
    init(devices[:2], experiment={"steps": 300, "step-size": 1000})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: run_bundle(tmp_path / "fleet" / name, None, True), "ab"))
    assert [served_statuses[name]["state"] for name in "ab"] == ["failed", "failed"]
    assert "diverged" in served_statuses["a"]["reason"]


def test_invalid_input_is_served_without_the_error_text(init, devices, served_statuses, tmp_path):
    init([device | {"data": "/no/rows.csv"} for device in devices])
    result = run_cli("peer", tmp_path / "fleet/a", "--stay")
    assert (served_statuses["a"]["state"], served_statuses["a"]["reason"]) == (
        "failed",
        INVALID_INPUT_REASON,
    )
    assert result.exit_code == 2
    assert "/no/rows.csv" in result.stderr


def test_peer_exits_if_it_reached_no_neighbor(init, devices, served_statuses, tmp_path):
    init(devices, experiment={"start-timeout": 0.1})
    assert (run_cli("peer", tmp_path / "fleet/a", "--stay").exit_code, served_statuses) == (1, {})


def test_peer_exits_if_a_neighbor_has_other_options(
    init, devices, make_idle_peer, served_statuses, tmp_path
):
    init(devices[:2], experiment={"seed": 1})
    with make_idle_peer(tmp_path / "fleet/b"):
        init(devices[:2], experiment={"seed": 2})
        result = run_cli("peer", tmp_path / "fleet/a", "--stay")
    assert (result.exit_code, served_statuses) == (1, {})
    assert "different runs" in result.stderr


def test_status_exit_code_reflects_a_failed_device(init, devices, tmp_path):
    init([devices[0], {"name": "b"}])
    bundle = Bundle.read(tmp_path / "fleet/a")
    for state, exit_code in (("complete", 0), ("failed", 1)):
        with status_server.serve_status(bundle, {"state": state}, ""):
            assert run_cli("status", tmp_path / "fleet/operator").exit_code == exit_code
