import json

from safetensors.torch import load_file
from torch.testing import assert_close

from flower_dsgdam import simulate
from tests.support.cli import run_cli


def test_ten_peers_reach_paper_auc_on_a9a_and_match_simulator(real_data, tmp_path):
    options = ["--data", real_data / "a9a", "--test", real_data / "a9a.t", "--workers", 10]
    options += ["--topology", "ring", "--preset", "paper", "--steps", 3000]
    for command in ("launch", "simulate"):
        assert run_cli(command, *options, "--out", tmp_path / command).exit_code == 0

    summary = json.loads((tmp_path / "launch/summary.json").read_text())
    assert (summary["status"], summary["steps"], summary["lost_peers"]) == ("complete", 3000, [])
    assert summary["test_auc"] >= 0.898
    launched, simulated = (
        load_file(tmp_path / command / "model.safetensors") for command in ("launch", "simulate")
    )
    assert_close(launched, simulated, rtol=0, atol=1e-4)
    assert len(list(tmp_path.glob("launch/peers/*/pid"))) == 10


def test_stored_config_reproduces_run(tmp_path):
    original = simulate(steps=50, seed=3, topology="random", gamma_y=0.5, out=tmp_path / "run")
    repeated = simulate(tmp_path / "run/settings.toml")
    assert_close(repeated.weights, original.weights, rtol=0, atol=0)


def test_evaluation_interval_does_not_change_weights():
    expected, actual = (simulate(steps=150, eval_every=interval).weights for interval in (150, 7))
    assert_close(actual, expected, rtol=0, atol=0)


def test_init_starts_from_saved_model(tmp_path):
    previous = simulate(steps=200, out=tmp_path / "run")
    warm_started = simulate(steps=10, init=tmp_path / "run")
    assert warm_started.metrics[0]["test_auc"] == previous.summary["test_auc"]
