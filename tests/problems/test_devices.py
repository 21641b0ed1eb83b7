"""Devices and precisions. `meta` tensors have no values, so they show host access without a GPU."""

from copy import copy
from dataclasses import replace

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flower_dsgdam import Fair, launch, load_model, simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.data.dataset import DenseDataset
from flower_dsgdam.data.formats.images import ImageDataset
from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.distributed.compression import CompressedGossip
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.oracles.base import LocalShards, OracleInputs
from flower_dsgdam.oracles.factory import make_oracle
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.oracles.sampler import Sampler
from flower_dsgdam.topology import make_topology
from tests.support.cli import run_cli
from tests.support.example_problems import Shifted, with_layer
from tests.support.gpu import needs_gpu
from tests.support.peers import run_peers
from tests.support.weights import compute_relative_error, is_bitwise_equal

META = torch.device("meta")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(params=["0", "1"], ids=["eager", "graphs"])
def cuda_graphs(request, monkeypatch):
    monkeypatch.setenv("DSGDAM_CUDA_GRAPHS", request.param)


class OnlyOnDevice(TorchDispatchMode):
    """Rejects tensors on the host. A meta tensor itself cannot be read or copied there."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for value in tree_leaves((args, kwargs, result)):
            # The generator's state is bytes that are always on the host.
            if isinstance(value, Tensor) and value.dim() and value.dtype != torch.uint8:
                assert value.is_meta, f"{operation} touches the host"
        return result


def move_oracle_to_meta(oracle):
    problem = copy(oracle.module.problem)
    if (shares := problem.population.shares) is not None:
        problem.population = replace(problem.population, shares=shares.to(META))
    if isinstance(oracle.dataset, ImageDataset):
        dataset = ImageDataset(*(tensor.to(META) for tensor in vars(oracle.dataset).values()))
    else:
        batch = oracle.dataset.get_batch(torch.arange(100))
        dataset = DenseDataset(*(tensor.to(META) for tensor in batch))
    worker_count = len(oracle.weights)
    sampler = Sampler([range(30)] * worker_count, range(worker_count), 0, META)
    module = MinimaxModule(problem, 0, META, torch.float32)
    shards = LocalShards(dataset, sampler, [1.0] * worker_count, 16)
    moved = make_oracle(OracleInputs(module, shards, oracle.buffers.to(META), Counters()))
    assert type(moved) is type(oracle)
    return moved


def run_step_on_meta(executor, compress=None):
    oracle = move_oracle_to_meta(executor.oracle)
    gossip = GroupGossip(InProcessGroup(executor.group.topology), oracle.counters)
    gossip = CompressedGossip(gossip, compress) if compress else gossip
    state = executor.method.init(oracle.allocate_parameters(), 0, oracle)
    # The first step may copy constants, such as the mixing matrix, to the device.
    executor.method.step(state, 0, oracle, gossip)
    previous_count = oracle.counters.gradient_count
    gossip.begin_step()
    with OnlyOnDevice():
        executor.method.step(state, 99, oracle, gossip)
    assert oracle.counters.gradient_count > previous_count


@pytest.mark.parametrize("algorithm", METHODS)
def test_method_step_does_not_touch_the_host(make_executor, blobs, algorithm):
    options = {"algorithm": algorithm, "workers": METHODS[algorithm].max_workers or 3}
    run_step_on_meta(make_executor(problem=Fair("mlp"), data=blobs, **options))


@pytest.mark.parametrize("problem", ["auc", "fair", "robust"])
def test_step_on_images_does_not_touch_the_host(make_executor, images, problem):
    run_step_on_meta(make_executor(problem=problem, model="cnn", data=images, workers=2))


def test_batchnorm_dropout_and_compression_do_not_touch_the_host(make_executor, blobs):
    model = with_layer(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
    run_step_on_meta(make_executor(problem=Shifted(model), data=blobs), compress="int4")


@pytest.mark.parametrize("touch", [lambda y: y.sum().item(), lambda y: torch.ones(3).to(y).sum()])
def test_host_access_in_a_loss_is_detected(make_executor, blobs, touch):
    class Touching(Shifted):
        def loss(self, x, y, batch):
            return super().loss(x, y, batch) + touch(y)

    executor = make_executor(problem=Touching(with_layer(nn.Dropout())), data=blobs)
    with pytest.raises((AssertionError, RuntimeError), match=r"touches the host|meta tensors"):
        run_step_on_meta(executor)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")
@pytest.mark.parametrize("command", ["simulate", "launch"])
def test_cuda_without_a_gpu_is_rejected(tmp_path, command):
    result = run_cli(command, "--device", "cuda", "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert "finds 0 CUDA GPUs" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [nn.Identity(), nn.BatchNorm1d(8)], ids=["vmap", "loop"])
def test_bfloat16_rounds_the_gradients_but_stores_float32(blobs, tmp_path, device, layer):
    model = with_layer(layer)
    options = {"problem": Fair(model), "data": blobs, "workers": 3, "steps": 30, "device": device}
    expected = simulate(**options).weights
    actual = simulate(**options, precision="bfloat16", out=tmp_path).weights
    assert 1e-5 < compute_relative_error(actual, expected) < 0.02
    assert load_model(tmp_path, model).module[0].weight.dtype == torch.float32


@needs_gpu
@pytest.mark.parametrize("model", ["linear", "mlp", "cnn", "resnet18"])
@pytest.mark.parametrize("problem", ["auc", "fair", "robust"])
def test_gpu_matches_cpu_in_float64(images, problem, model):
    options = {"problem": problem, "model": model, "data": images, "precision": "float64"}
    options |= {"workers": 2, "steps": 4, "batch_size": 16}
    on_gpu, on_cpu = (simulate(device=device, **options).weights for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-5, rtol=1e-5)


@needs_gpu
@pytest.mark.parametrize(("model", "tolerance"), [("linear", 1e-4), ("mlp", 1e-4), ("cnn", 1e-2)])
@pytest.mark.usefixtures("cuda_graphs")
@pytest.mark.parametrize("problem", ["auc", "fair", "robust"])
def test_gpu_matches_cpu_in_float32(images, problem, model, tolerance):
    """Torch computes convolutions in TF32 by default."""
    options = {"problem": problem, "model": model, "data": images, "workers": 3, "steps": 10}
    on_gpu, on_cpu = (simulate(device=device, **options).weights for device in ("cuda", "cpu"))
    assert compute_relative_error(on_gpu, on_cpu) < tolerance


@needs_gpu
@pytest.mark.usefixtures("cuda_graphs")
def test_step_does_not_synchronize_the_gpu(make_executor, images):
    executor = make_executor(problem="fair", model="resnet18", data=images, device="cuda")
    executor.run_steps(3)

    def set_sync_debug_mode(step):
        torch.cuda.set_sync_debug_mode("error" if step < 8 else "default")

    try:
        executor.run_steps(5, on_step_end=set_sync_debug_mode)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (executor.step, executor.state.z.is_cuda, executor.warnings) == (8, True, [])


@needs_gpu
@pytest.mark.parametrize("model", ["linear", "mlp", "cnn", "resnet18"])
@pytest.mark.usefixtures("cuda_graphs")
def test_gpu_resume_is_bitwise_identical_with_deterministic_cudnn(
    images, tmp_path, monkeypatch, model
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    options = {"problem": "fair", "model": model, "data": images, "workers": 2, "device": "cuda"}
    simulate(**options, steps=6, out=tmp_path / "run")
    resumed = simulate(out=tmp_path / "run", resume=True, steps=12)
    assert is_bitwise_equal(resumed.weights, simulate(**options, steps=12).weights)


@needs_gpu
def test_mixing_preserves_the_mean_when_tf32_is_enabled():
    group, values = InProcessGroup(make_topology("random", 32)), torch.randn(32, 4096).cuda()
    torch.set_float32_matmul_precision("high")
    try:
        delta = group.neighbor_exchange(values, torch.empty_like(values)).wait()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert delta.sum(0).abs().max() < 1e-5


@needs_gpu
@pytest.mark.parametrize("compress", ["none", "int8"])
def test_gpu_peers_match_the_simulator(blobs, compress):
    options = {"problem": Shifted(with_layer(nn.Dropout())), "data": blobs, "device": "cuda"}
    options |= {"workers": 2, "steps": 20, "precision": "float64", "compress": compress}
    expected = simulate(**options).weights
    for peer in run_peers(**options, peer_timeout=120):
        torch.testing.assert_close(peer.weights, expected, atol=1e-9, rtol=0)


@needs_gpu
@pytest.mark.usefixtures("cuda_graphs")
def test_launched_gpu_peers_match_the_simulator(images, tmp_path):
    options = {"problem": "fair", "model": "cnn", "data": images, "device": "cuda"}
    options |= {"workers": 2, "steps": 20, "precision": "float64"}
    launched = launch(**options, out=tmp_path / "run")
    assert launched.summary["remarks"] == []
    torch.testing.assert_close(launched.weights, simulate(**options).weights, atol=1e-9, rtol=0)
