import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from flower_dsgdam import Fair, load_model, simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT
from flower_dsgdam.training.executor import StepExecutor
from tests.support.cli import run_cli


def assert_on_simplex(ys):
    assert ys.min() >= 0
    assert (ys.sum(-1) - 1).abs().max() < 1e-5


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=12))
def test_projection_returns_nearest_simplex_point(values):
    y = torch.tensor([values], dtype=torch.float64)
    projected = Fair().project_batched(y, y.shape[1:])
    assert_on_simplex(projected)
    vertex_directions = torch.eye(len(values)) - projected
    assert (vertex_directions @ (y - projected).T).max() < 1e-9


def test_gradient_is_unbiased_when_shards_lack_classes(make_executor, blobs):
    options = {"partition": "label", "batch_size": "full", "precision": "float64"}
    oracle = make_executor(problem=Fair(uniformity=0.7), data=blobs, test=blobs, **options).oracle
    z = torch.rand(24, dtype=torch.float64, requires_grad=True)
    gradient_fields = oracle.add_fields(
        oracle.allocate_parameters(), oracle.draw(0), (UNIT_WEIGHT, z.detach().repeat(3, 1))
    )

    (inputs, classes), (weight, bias, y) = blobs, z.split([18, 3, 3])
    losses = cross_entropy(inputs.double() @ weight.view(3, 6).T + bias, classes, reduction="none")
    class_losses = torch.stack([losses[classes == class_index].mean() for class_index in range(3)])
    (gradient,) = torch.autograd.grad(y @ class_losses - 0.7 / 2 * y @ y, z)
    torch.testing.assert_close(gradient_fields.mean(0), torch.cat([gradient[:-3], -gradient[-3:]]))


@pytest.mark.parametrize("algorithm", METHODS)
def test_y_stays_on_simplex_at_boundary(make_executor, blobs, algorithm):
    worker_count = METHODS[algorithm].max_workers or 6
    options = {"algorithm": algorithm, "workers": worker_count, "step_size_y": 1, "model": "mlp"}
    executor, min_weight = make_executor(problem=Fair(uniformity=0), data=blobs, **options), 1
    for _ in range(40):
        executor.run_steps(1)
        assert_on_simplex(ys := executor.state.z[:, -3:])
        min_weight = min(min_weight, ys.min())
    assert min_weight < 0.05


def test_reported_metrics_match_saved_model(blobs, tmp_path):
    summary = simulate(problem="fair", data=blobs, test=blobs, steps=20, out=tmp_path).summary
    is_correct = (load_model(tmp_path).module(blobs[0]).argmax(1) == blobs[1]).double()
    assert summary["test_accuracy"] == pytest.approx(is_correct.mean())
    min_accuracy = min(is_correct[blobs[1] == class_index].mean() for class_index in range(3))
    assert summary["worst_class_accuracy"] == pytest.approx(min_accuracy)


def test_subclass_adds_metrics_and_overrides_projection(blobs):
    class Capped(Fair):
        def project(self, y):
            return y.clamp(0, 0.2)

        def metrics(self, x, y, batch):
            return {"max_weight": y.max()}

    summary = simulate(problem=Capped(), data=blobs, steps=20).summary
    assert summary["max_weight"] == pytest.approx(0.2)
    assert summary["test_accuracy"] > 0.5


@pytest.mark.timeout(1800)
def test_cnn_learns_every_cifar10_class(cifar, tmp_path, monkeypatch):
    run_step, y_history = StepExecutor._run_step, []

    def run_and_record_step(executor):
        run_step(executor)
        y_history.append(executor.state.z[:, -10:].clone())

    monkeypatch.setattr(StepExecutor, "_run_step", run_and_record_step)
    arguments = "--problem fair --model cnn --workers 8 --topology ring --batch-size 32 --steps 600"
    files = ["--data", cifar["data"], "--test", cifar["test"], "--out", tmp_path]
    assert run_cli("simulate", *arguments.split(), *files).exit_code == 0

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["test_accuracy"] >= 0.47
    assert summary["worst_class_accuracy"] >= 0.35
    assert_on_simplex(torch.stack(y_history))
    assert len(y_history) == 600
    car_weight, cat_weight = y_history[-1].mean(0)[[1, 3]]
    assert cat_weight > 2 * car_weight, "a class with a high loss must get a larger weight"
