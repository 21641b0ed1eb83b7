"""Captured steps against eager ones: with CUDA graphs on a GPU, and with a trace on the CPU."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from flower_dsgdam import Method, Pair, simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.local_sgda import LocalSgda
from flower_dsgdam.oracles import linear_auc
from flower_dsgdam.training import graph_cache
from tests.support.example_problems import EdgeCaseModule, Shifted, with_layer
from tests.support.gpu import needs_gpu
from tests.support.traced_graph import TracedGraph

STEPS = 14


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def compare_with_eager(request, monkeypatch):
    """Asserts that capture changes no result. Returns the replay count and the capture warnings."""
    device, replays = request.param, []
    graph_class = TracedGraph if device == "cpu" else graph_cache.CudaGraph
    replay = graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda *args: replays.append(replay(*args)))
    monkeypatch.setattr(graph_cache, "CudaGraph", graph_class)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def run(captures, options):
        monkeypatch.setattr(graph_cache, "is_capture_enabled", lambda device: captures)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        defaults = {"workers": 3, "steps": STEPS, "batch_size": 8, "eval_every": 5}
        return simulate(**defaults | options, device=device)

    def compare(**options):
        expected, actual = run(False, options), run(True, options)
        assert actual.summary["status"] == "complete"
        torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
        torch.testing.assert_close(actual.dual, expected.dual, rtol=0, atol=0)
        for key in ("gradients", "exchanges", "bytes_sent"):
            assert actual.summary[key] == expected.summary[key]
        return len(replays), " ".join(r for r in actual.summary["remarks"] if "CUDA graph" in r)

    return compare


@pytest.mark.parametrize("problem", ["auc", "fair"])
@pytest.mark.parametrize("algorithm", METHODS)
def test_every_method_is_captured(compare_with_eager, blobs, algorithm, problem):
    options = {
        "dgda-vr": {"restart_every": 3},
        "dream": {"restart_probability": 0.4},
        "local-sgda": {"local_steps": 2},
        "local-sgda-plus": {"local_steps": 2, "snapshot_every": 4},
        "smoothed-sagda": {"workers": 1},
    }.get(algorithm, {})
    data = blobs[0], blobs[1].clamp(max=1)
    replay_count, warning = compare_with_eager(
        algorithm=algorithm, problem=problem, data=data, **options
    )
    assert not warning
    assert replay_count >= STEPS - 2 * 3


@pytest.mark.parametrize(
    "options",
    [
        {"problem": "auc", "model": "cnn", "step_size": 0.001},
        {"problem": "fair", "model": "cnn", "compress": "int4"},
        {"problem": "robust", "model": "mlp"},
        {"problem": "auc", "batch_size": "full"},
        {"problem": "auc", "workers": 49, "topology": "ring"},
    ],
    ids=str,
)
def test_built_in_problems_are_captured_on_augmented_images(compare_with_eager, images, options):
    assert compare_with_eager(data=images, test=images, **options) == (STEPS - 2, "")


def test_linear_auc_is_captured_in_microbatches(compare_with_eager, images, monkeypatch):
    monkeypatch.setattr(linear_auc, "MAX_MICROBATCH_ELEMENTS", 1)
    assert compare_with_eager(data=images, batch_size=40) == (STEPS - 2, "")


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: with_layer(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout())),
        lambda: nn.Sequential(nn.Dropout(inplace=True), nn.Linear(6, 3)),
        lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)),
        EdgeCaseModule,
    ],
    ids=["batchnorm and dropout", "in-place dropout", "in-place input", "tied and frozen"],
)
def test_user_models_are_captured(compare_with_eager, blobs, make_model):
    assert compare_with_eager(problem=Shifted(make_model()), data=blobs) == (STEPS - 2, "")


def test_lazy_dataset_is_loaded_outside_the_graph(compare_with_eager, blobs):
    class Noisy(Dataset):
        def __len__(self):
            return len(blobs[0])

        def __getitem__(self, index):
            return blobs[0][index] + torch.randn(6), blobs[1][index]

    problem = Shifted(with_layer(nn.Dropout()))
    assert compare_with_eager(problem=problem, data=Noisy()) == (STEPS - 2, "")


def test_each_generation_captures_its_own_graph(compare_with_eager, blobs):
    options = {"problem": "fair", "data": blobs, "faults": [{"down": [0, 1], "at": 6}]}
    assert compare_with_eager(**options) == (STEPS - 4, "")


@dataclass
class PointState:
    z: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Annealed(Method):
    """Uses the step as a number, so its steps cannot share a graph."""

    def init(self, z, step, oracle):
        return PointState(z)

    def step(self, state, step, oracle, gossip):
        field, scratch = oracle.scratch
        oracle.add_fields(field.zero_(), oracle.draw(step), (Pair(1, 1), state.z))
        oracle.project(gossip.mix(state.z.sub_(field, alpha=0.1 / (1 + step)), scratch))


class WronglyDeclared(Annealed):
    def get_step_variant(self, step, oracle):
        return 0


class AnnealedSubclass(LocalSgda):
    def step(self, state, step, oracle, gossip):
        super().step(state, step, oracle, gossip)
        state.z.mul_(0.9 if step == STEPS - 2 else 1)


@pytest.mark.parametrize("method", [Annealed, AnnealedSubclass])
def test_user_method_gets_captured_gradients(compare_with_eager, blobs, method):
    assert compare_with_eager(algorithm=method, problem="fair", data=blobs) == (STEPS - 2, "")


def test_replay_that_differs_is_rejected(compare_with_eager, blobs):
    _, warning = compare_with_eager(algorithm=WronglyDeclared, problem="fair", data=blobs)
    assert "first replay differs" in warning


def test_decaying_step_size_runs_eagerly(compare_with_eager, blobs, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_KEY_COUNT", 4)
    options = {"algorithm": "local-sgda", "decay": 0.1, "problem": "fair", "data": blobs}
    replay_count, warning = compare_with_eager(**options)
    assert replay_count == 0
    assert "differ from step to step" in warning


class Scale(nn.Module):
    def __init__(self, get_factor):
        super().__init__()
        self.get_factor, self.call_count = get_factor, 0
        self.dropout = nn.Dropout()  # Keeps vmap out, which would reject some of the factors.

    def forward(self, inputs):
        return self.dropout(inputs) * self.get_factor(self, inputs)


def count_calls(layer, inputs):
    layer.call_count += 1
    return 1 + (layer.call_count > 60)


@pytest.mark.parametrize(
    ("get_factor", "cause"),
    [
        (lambda layer, inputs: 1 + (inputs.sum().item() > 0), "synchronizing"),
        (count_calls, "Python state"),
        (lambda layer, inputs: 1 + (random.random() < 0.01), "Python state"),
        (lambda layer, inputs: 1 + (np.random.rand() < 0.01), "Python state"),  # noqa: NPY002
    ],
    ids=["item", "counter", "random", "numpy"],
)
def test_loss_that_depends_on_the_host_runs_eagerly(compare_with_eager, blobs, get_factor, cause):
    problem = Shifted(with_layer(Scale(get_factor)))
    replay_count, warning = compare_with_eager(problem=problem, data=blobs)
    assert replay_count == 0
    assert cause in warning


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_model_that_retains_its_autograd_graph_runs_eagerly(compare_with_eager, blobs):
    model = with_layer(nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8)), nn.Dropout()))
    replay_count, warning = compare_with_eager(problem=Shifted(model), data=blobs)
    assert replay_count == 0
    assert "grad_fn" in warning


class Centered(nn.Module):
    """Updates its buffer through a view."""

    def __init__(self):
        super().__init__()
        self.register_buffer("moments", torch.zeros(2, 8))

    def forward(self, inputs):
        if not hasattr(self, "mean"):
            self.mean = self.moments[0]
        if self.training:
            self.mean.lerp_(inputs.detach().mean(0), 0.5)
        return inputs - self.moments[0]


class RunningMinimum(nn.Module):
    """Its buffer starts infinite, so it is not among the flat buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("minimum", torch.tensor(torch.inf))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, inputs):
        self.minimum = torch.minimum(self.minimum, inputs.detach().min())
        return self.norm(inputs) - self.minimum / 10


@pytest.mark.parametrize("layer_class", [Centered, RunningMinimum])
def test_state_outside_the_flat_buffers_runs_eagerly(compare_with_eager, blobs, layer_class):
    replay_count, warning = compare_with_eager(
        problem=Shifted(with_layer(layer_class())), data=blobs
    )
    assert replay_count == 0
    assert "Python state" in warning


def test_buffer_stays_aliased_to_its_view(blobs):
    result = simulate(problem=Shifted(with_layer(Centered())), data=blobs, workers=2, steps=5)
    assert result.weights["1.moments"][0].abs().min() > 0
