import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes

from flower_dsgdam import Robust, load_model, simulate

RUN_OPTIONS = {"workers": 4, "batch_size": 32, "steps": 500, "eval_every": 500}


def compute_worst_case_loss(weight, bias, inputs, targets, radius):
    """For a linear regression, the worst-case δ is parallel to the weights."""
    residuals, max_shift = inputs @ weight + bias - targets, radius * np.linalg.norm(weight)
    return max(((residuals + sign * max_shift) ** 2).mean() / 2 for sign in (1, -1))


def test_linear_regression_minimizes_worst_case_loss(tmp_path):
    inputs = torch.randn(400, 4)
    targets = inputs @ torch.tensor([3.0, -2, 1, 0]) + 10 + torch.randn(400)
    data = (inputs, targets)
    summary = simulate(
        problem=Robust(radius=1), data=data, test=data, out=tmp_path, **RUN_OPTIONS
    ).summary

    arrays = (inputs.double().numpy(), targets.double().numpy(), 1)
    basis_outputs = load_model(tmp_path).module(torch.eye(5)[:, :4]).detach().numpy()[:, 0]
    actual = compute_worst_case_loss(
        basis_outputs[:4] - basis_outputs[4], basis_outputs[4], *arrays
    )
    assert summary["robust_loss"] == pytest.approx(actual, rel=1e-4)
    centered = (arrays[0] - arrays[0].mean(0), arrays[1] - arrays[1].mean(), 1)
    optimum = minimize(lambda weight: compute_worst_case_loss(weight, 0, *centered), np.ones(4)).fun
    assert optimum <= actual < 1.1 * optimum


@pytest.mark.parametrize("algorithm", ["smoothed2-dsgdam", "local-sgda-plus"])
def test_robust_classifier_outperforms_standard_one_under_attack(algorithm):
    options = {
        "problem": "robust",
        "model": "mlp",
        "radius": 3,
        "algorithm": algorithm,
    } | RUN_OPTIONS
    # Early iterates oscillate, so the improvement at a given step depends on rounding.
    options |= {"steps": 1500, "eval_every": 1500}
    robust, standard = (
        simulate(**options, step_size_y=step_size).summary for step_size in (None, 0)
    )
    assert robust["robust_accuracy"] > standard["robust_accuracy"] + 0.03
    assert robust["robust_loss"] < 0.8 * standard["robust_loss"]
    assert robust["test_accuracy"] > 0.9


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_robust_regression_outperforms_standard_one_with_defaults(tmp_path, model):
    table = np.column_stack(load_diabetes(return_X_y=True, scaled=False))
    header = ",".join([*"abcdefghij", "progress"])
    np.savetxt(file := tmp_path / "diabetes.csv", table, delimiter=",", header=header, comments="")
    options = {"problem": "robust", "model": model, "data": file, "label": "progress"} | RUN_OPTIONS
    standard = simulate(**options, step_size_y=0).summary
    robust = simulate(**options, out=tmp_path / "run").summary
    assert robust["robust_loss"] < 0.85 * standard["robust_loss"]

    predictions = load_model(tmp_path / "run").predict(file).labels
    assert np.square(predictions - table[:, -1]).mean() < 0.65 * table[:, -1].var()


def test_perturbation_reaches_but_does_not_exceed_radius(make_executor, blobs):
    executor, norms = make_executor(problem=Robust(radius=0.5), data=blobs), []
    for _ in range(30):
        executor.run_steps(1)
        delta, lean = executor.state.z[:, executor.oracle.x_size :].split([6, 1], 1)
        norms.append(delta.norm(dim=1).max())
        assert lean.abs().max() <= 0.5 + 1e-6
    assert 0.45 < max(norms) <= 0.5 + 1e-6
