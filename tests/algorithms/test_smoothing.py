"""On `f = −x²/2 + xy − μy²/2`, with one step size for x and y, only strong smoothing converges."""

import pytest

from flower_dsgdam import simulate

PROBLEM_OPTIONS = {
    "problem": "quadratic",
    "dimension": 1,
    "curvature": -1,
    "condition": 10,
    "workers": 8,
}
RUN_OPTIONS = {"step_size": 0.02, "batch_size": "full", "precision": "float64", "steps": 2500}


# Without skew all workers are identical, which would hide an error in the mixing.
@pytest.mark.parametrize("skew", [0, 1])
def test_smoothed2_dsgdam_converges(skew):
    result = simulate(
        **PROBLEM_OPTIONS, **RUN_OPTIONS, skew=skew, gamma=2, beta_hat_x=0.01, beta_hat_y=0.5
    )
    assert result.metrics[-1]["gradient_norm"] < 1e-6
    assert result.summary["distance"] < 1e-5


@pytest.mark.parametrize("name", ["dsgda", "dm-hsgd"])
def test_method_without_smoothing_diverges(name):
    result = simulate(**PROBLEM_OPTIONS, **RUN_OPTIONS, algorithm=name)
    assert result.summary["status"] == "failed"
    assert "diverged" in result.summary["reason"]
    assert result.metrics[-1]["distance"] > 20 * result.metrics[0]["distance"]
