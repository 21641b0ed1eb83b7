"""Peers that join late or rejoin, as threads over real gRPC."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from flower_dsgdam.distributed.backends.in_process import InjectedFault, InProcessBackend
from flower_dsgdam.storage.checkpoints import CheckpointManager
from flower_dsgdam.training.run_spec import resolve_run_spec
from flower_dsgdam.training.trainer import Trainer
from tests.support.peers import make_endpoints, run_peer, run_peers
from tests.support.tcp_proxy import install_proxies
from tests.support.weights import flatten_weights, is_bitwise_equal

QUADRATIC_OPTIONS = {"problem": "quadratic", "skew": 1.0, "condition": 1.0, "batch_size": "full"}


@pytest.fixture
def resume_ring(tmp_path):
    """Continues a ring of 3 from its checkpoints, optionally without the reduction tree's root."""

    def resume(options, steps, without_root=False):
        run_options = options | {"workers": 3, "steps": steps, "eval_every": 1000}
        endpoints = list(make_endpoints(resolve_run_spec(run_options).topology).values())
        if without_root:
            run_options, endpoints = run_options | {"start_timeout": 3}, endpoints[1:]

        def resume_peer(endpoint):
            checkpoints = CheckpointManager(tmp_path / endpoint.name, 0)
            return run_peer(run_options, endpoint, checkpoints=checkpoints)

        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(resume_peer, endpoints)
        assert all(is_bitwise_equal(first.weights, result.weights) for result in others)
        return first

    return resume


def test_peer_with_stale_checkpoint_receives_current_model(resume_ring):
    options = QUADRATIC_OPTIONS | {"compress": "int4", "local_steps": 2}
    resume_ring(options, 11)
    assert resume_ring(options, 101, without_root=True).summary["distance"] > 0.1
    summary = resume_ring(options, 300).summary
    assert (summary["status"], summary["returned_peers"]) == ("complete", {"worker-0": 101})
    assert summary["distance"] < 0.01


def test_late_peer_receives_existing_encoding(tmp_path, resume_ring):
    """Its file has a category that no other peer's file has."""
    (data_directory := tmp_path / "data").mkdir()
    for worker, color in enumerate(["green", "red", "red"]):
        sizes = np.random.default_rng(worker).normal(size=200)
        rows = [
            f"{size},{[color, 'blue'][index % 2]},{size > 0}" for index, size in enumerate(sizes)
        ]
        (data_directory / f"{worker}.csv").write_text("\n".join(["size,color,label", *rows]))
    options = {"data": data_directory, "label": "label"}
    partial_result = resume_ring(options, 50, without_root=True)
    rejoined_result = resume_ring(options, 100)
    assert partial_result.summary["status"] == "partial"
    assert rejoined_result.summary["status"] == "complete"
    assert (
        flatten_weights(rejoined_result.weights).shape
        == flatten_weights(partial_result.weights).shape
    )
    assert rejoined_result.summary["test_auc"] > 0.98


def make_mlp_options():
    """A model with buffers, whose frames span several chunks."""
    torch.manual_seed(0)
    layers = nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 1)
    return {"model": nn.Sequential(*layers), "batch_size": 32, "step_size": 0.005}


def test_model_with_buffers_survives_resume_and_regroup(resume_ring):
    options = make_mlp_options()
    resume_ring(options, 5)
    uninterrupted = run_peers(**options, workers=3, steps=10, eval_every=1000)[0]
    assert is_bitwise_equal(resume_ring(options, 10).weights, uninterrupted.weights)
    resume_ring(options, 20, without_root=True)
    summary = resume_ring(options, 40).summary
    assert summary["status"] == "complete"
    assert summary["test_auc"] > 0.9


def test_resets_within_large_frames_are_bitwise_identical():
    options = make_mlp_options() | {
        "workers": 2,
        "steps": 20,
        "eval_every": 20,
        "peer_timeout": 100,
    }
    endpoints = make_endpoints(resolve_run_spec(options).topology)
    proxies = install_proxies(endpoints, reset_every=3_000_000).values()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_peer, options, endpoint) for endpoint in endpoints.values()]
    for proxy in proxies:
        proxy.close()
    assert sum(proxy.reset_count for proxy in proxies) >= 5
    assert futures[0].result().summary["regroups"] == 0
    assert is_bitwise_equal(futures[0].result().weights, run_peers(**options)[0].weights)


def test_peers_with_different_encodings_resume_as_one_group(tmp_path):
    (data_directory := tmp_path / "data").mkdir()
    for worker, colors in enumerate(["ab", "ab", "abc", "abc"]):
        rows = [f"{index / 7},{colors[index % len(colors)]},{index > 30}" for index in range(60)]
        (data_directory / f"{worker}.csv").write_text("\n".join(["size,color,label", *rows]))
    options = {"data": data_directory, "label": "label", "workers": 4}

    def make_checkpoint_manager(name):
        return CheckpointManager(tmp_path / name, 0)

    def train_isolated(name):
        spec = resolve_run_spec(options | {"steps": 5})
        faults = [
            InjectedFault((worker,), 0, None) for worker in spec.topology.names if worker != name
        ]
        backend = InProcessBackend(spec.topology, faults)
        checkpoints = make_checkpoint_manager(name)
        return Trainer(spec, spec.load_dataset([name]), backend, checkpoints=checkpoints).run()

    endpoints = make_endpoints(resolve_run_spec(options).topology)
    assert (
        len({flatten_weights(train_isolated(name).model.tensors).shape for name in endpoints}) == 2
    )
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(
                run_peer, options | {"steps": 20}, endpoint, (), make_checkpoint_manager(name)
            )
            for name, endpoint in endpoints.items()
        ]
    assert [future.result().summary["status"] for future in futures] == ["complete"] * 4
