import json

import pytest

from flower_dsgdam import Advice, simulate
from tests.support.cli import run_cli
from tests.support.peers import run_peers


@pytest.fixture
def unstable_step_size(monkeypatch):
    get_step_size = Advice.step_size
    monkeypatch.setattr(Advice, "step_size", lambda self, *args: get_step_size(self, *args) * 40)


def test_diverging_default_step_size_is_halved_until_recovery(unstable_step_size):
    summary = simulate(steps=1000).summary
    assert summary["status"] == "complete"
    assert summary["test_auc"] > 0.95
    assert "halved its step size" in summary["remarks"][-1]


def test_peers_roll_back_together(unstable_step_size):
    first, *others = run_peers(workers=3, steps=600)
    assert first.summary["test_auc"] > 0.95
    assert "halved its step size" in first.summary["remarks"][-1]
    assert all(peer.weights["weight"].equal(first.weights["weight"]) for peer in others)


def test_diverging_explicit_step_size_fails_early_and_keeps_metrics(tmp_path):
    run_directory = tmp_path / "run"
    result = run_cli("simulate", "--step-size", 50, "--steps", 100_000, "--out", run_directory)
    summary = json.loads((run_directory / "summary.json").read_text())
    assert (result.exit_code, summary["status"]) == (1, "failed")
    assert "diverged" in result.stderr
    assert summary["steps"] <= 100
    assert json.loads((run_directory / "metrics.jsonl").read_text().splitlines()[0])["step"] == 0
    assert not (run_directory / "model.safetensors").exists()
