"""A ring of 6 on label-sorted a9a loses the one peer whose rows are all positive."""

import signal

import numpy as np
import pytest
import torch
from sklearn.datasets import load_svmlight_file

from flower_dsgdam import simulate
from flower_dsgdam.data.partitioning import partition_indices
from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.distributed.gossip import CompletedWork, IdentityGossip
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.faults.launching import Launch
from tests.support.centralized_reference import fit_centralized_scorer
from tests.support.polling import TIMEOUT
from tests.support.weights import flatten_weights

STEPS, TOLERANCE = 600, 0.02


@pytest.fixture(scope="module")
def a9a_options(real_data):
    files = {"data": real_data / "a9a", "test": real_data / "a9a.t"}
    return files | {"workers": 6, "partition": "label", "steps": STEPS, "eval_every": 100}


@pytest.fixture(scope="module")
def relative_error(real_data, a9a_options):
    """The error of a model's scores, relative to the optimum for the five surviving workers."""
    features, labels = load_svmlight_file(str(real_data / "a9a"))
    features, positive = features.toarray(), labels > 0
    *surviving_shards, failed_shard = partition_indices(
        positive.astype(int), 6, "label", 1.0, seed=0
    )
    assert positive[failed_shard].all()
    row_indices = np.concatenate(surviving_shards)
    expected = fit_centralized_scorer(features[row_indices], positive[row_indices])(features)
    spec = resolve_run_spec(a9a_options)
    dataset = spec.load_dataset(spec.topology.names)
    encoding = dataset.fit_encoding(InProcessGroup(spec.topology), standardize=True)
    scaled = features * encoding.scaling.factor

    def compute_error(weights):
        return np.std(scaled @ flatten_weights(weights).numpy() - expected) / np.std(expected)

    return compute_error


def test_survivors_of_killed_peer_reach_their_optimum(
    tmp_path, throttle, a9a_options, relative_error
):
    options = a9a_options | throttle.enable_from_step(100) | {"batch_size": "full"}
    with Launch(tmp_path / "run", **options) as launch:
        launch.wait_for_step(100)
        launch.send_signal(signal.SIGKILL, 5)
        throttle.release()
        exit_code, summary = launch.wait_for_exit()
        assert "worker-5 failed: no heartbeat within peer-timeout = 10 s" in launch.get_log()
    assert (exit_code, summary["status"], summary["lost_peers"]) == (3, "partial", ["worker-5"])
    assert summary["steps"] == STEPS
    assert all(
        launch.get_peer_directory(peer).read_summary().unrepresented_workers == ["worker-5"]
        for peer in range(5)
    )
    assert relative_error(launch.get_weights()) < TOLERANCE


def test_survivors_of_simulated_fault_reach_their_optimum(a9a_options, relative_error):
    result = simulate(**a9a_options, batch_size="full", faults=[{"down": [5], "at": 100}])
    assert (result.summary["status"], result.summary["lost_peers"]) == ("partial", ["worker-5"])
    assert relative_error(result.weights) < TOLERANCE
    assert relative_error(simulate(**a9a_options, batch_size="full").weights) > 3 * TOLERANCE


class DroppedEdgesGossip(IdentityGossip):
    """Drops the last worker's edges without reinitializing the method's state."""

    def __init__(self, topology):
        edges = [edge for edge in topology.edges if topology.names[-1] not in edge]
        weights = torch.tensor(
            topology.get_live_component(edges, topology.names[0]).weights.toarray()
        )
        weights = torch.block_diag(weights, torch.ones(1)).float()
        self._mixing_operator = weights - torch.eye(len(weights))

    def start(self, values, out):
        return CompletedWork(torch.matmul(self._mixing_operator, values, out=out))


def test_survivors_miss_their_optimum_without_regroup(a9a_options, relative_error):
    spec = resolve_run_spec(a9a_options | {"batch_size": "full"})
    executor = build_simulation_trainer(spec).setup().executor
    gossip = DroppedEdgesGossip(spec.topology)
    executor.run_steps(100)
    for step in range(100, STEPS):
        executor.method.step(executor.state, step, executor.oracle, gossip)
    module = executor.oracle.module
    module.bind_parameters(executor.state.z[:5].mean(0))
    assert relative_error(module.problem.get_model(module.x).state_dict()) > 3 * TOLERANCE


def test_run_is_complete_after_killed_peer_restarts(tmp_path, throttle, a9a_options):
    options = (
        a9a_options | throttle.enable_from_step(200) | {"peer_timeout": 4, "checkpoint_every": 0}
    )
    with Launch(tmp_path / "run", **options) as launch:
        launch.wait_for_step(200)
        launch.send_signal(signal.SIGKILL, 5)
        launch.wait_for_log("5 workers, without worker-5")
        restarted = launch.restart(5)
        launch.wait_for_log(": 6 workers.")
        throttle.release()
        exit_code, summary = launch.wait_for_exit()
        restarted.join(TIMEOUT)
    assert (exit_code, restarted.exitcode, summary["status"]) == (0, 0, "complete")
    assert summary["lost_peers"] == []
    assert launch.get_peer_directory(5).read_summary().unrepresented_workers == []
    assert summary["test_auc"] == pytest.approx(
        simulate(**a9a_options).summary["test_auc"], abs=0.002
    )
