"""Requirements that apply to every method."""

import pytest
import torch

from flower_dsgdam import simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.runtime import lifecycle
from tests.support.peers import run_peers

parametrize_methods = pytest.mark.parametrize("name", METHODS)
COST_KEYS = ("gradients", "exchanges", "bytes_sent")


def make_worker_options(name, worker_count):
    return {"algorithm": name, "workers": METHODS[name].max_workers or worker_count}


def compute_final_distance(name, skew):
    problem_options = {
        "problem": "quadratic",
        "dimension": 2,
        "condition": 10,
        "noise": 1,
        "skew": skew,
    }
    run_options = {"steps": 500, "eval_every": 500, "batch_size": "full", "precision": "float64"}
    return simulate(**make_worker_options(name, 4), **problem_options, **run_options).summary[
        "distance"
    ]


@parametrize_methods
def test_defaults_solve_quadratic_problem(name):
    # Only gradient-tracking methods converge under skew.
    assert compute_final_distance(name, skew=0 if METHODS[name].uses_global_average else 2) < 1e-4


@pytest.mark.parametrize("name", ["local-sgda", "local-sgda-plus"])
def test_local_methods_are_biased_under_skew(name):
    assert compute_final_distance(name, skew=2) > 1e-2


@parametrize_methods
def test_peers_match_simulator(name):
    options = make_worker_options(name, 3) | {
        "topology": "line",
        "steps": 60,
        "eval_every": 60,
        "batch_size": 16,
    }
    simulated = simulate(**options)
    for peer in run_peers(**options, peer_timeout=120):
        assert peer.summary["status"] == "complete"
        torch.testing.assert_close(peer.weights, simulated.weights, rtol=0, atol=1e-4)
        assert [peer.summary[key] for key in COST_KEYS] == [
            simulated.summary[key] for key in COST_KEYS
        ]


@pytest.mark.parametrize(
    "reduced_communication", [False, True], ids=["plain", "reduced_communication"]
)
@parametrize_methods
def test_resume_is_bitwise_identical(name, reduced_communication, tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "write_report", lambda directory: None)  # Plotting is slow.
    options = make_worker_options(name, 4) | {"batch_size": 16, "eval_every": 100}
    if reduced_communication and METHODS[name].max_workers:
        options |= {"preset": "paper", "step_size": 1e-4}
    elif reduced_communication:
        # The checkpoint then falls between two exchanges.
        options |= {
            "local_steps": 3,
            "compress": "none" if METHODS[name].uses_global_average else "int4",
        }
    uninterrupted = simulate(**options, steps=200)
    interrupted = simulate(**options, steps=100, out=tmp_path)
    resumed = simulate(out=tmp_path, resume=True, steps=200)

    assert (resumed.summary["status"], resumed.summary["regroups"]) == ("complete", 0)
    assert not torch.equal(interrupted.weights["weight"], uninterrupted.weights["weight"])
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, rtol=0, atol=0)
    torch.testing.assert_close(resumed.dual, uninterrupted.dual, rtol=0, atol=0)
    assert [resumed.summary[key] for key in COST_KEYS] == [
        uninterrupted.summary[key] for key in COST_KEYS
    ]


@parametrize_methods
def test_defaults_reach_auc_092_on_ijcnn1(name, real_data):
    result = simulate(data=real_data / "ijcnn1.bz2", algorithm=name, steps=2000, eval_every=2000)
    assert result.summary["test_auc"] >= 0.92
