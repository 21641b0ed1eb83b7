import pytest

from flower_dsgdam import InputError, simulate
from flower_dsgdam.algorithms import METHODS

MIN_METRICS = {"auc": ("test_auc", 0.95), "fair": ("test_accuracy", 0.8)}
MIN_METRICS["robust"] = ("robust_accuracy", 0.8)


@pytest.mark.parametrize("algorithm", METHODS)
@pytest.mark.parametrize("problem", MIN_METRICS)
def test_method_trains_mlp_with_defaults(problem, algorithm):
    worker_count, (metric, minimum) = METHODS[algorithm].max_workers or 4, MIN_METRICS[problem]
    options = {"steps": 150, "eval_every": 150, "batch_size": 32, "workers": worker_count}
    summary = simulate(problem=problem, model="mlp", algorithm=algorithm, **options).summary
    assert (summary["status"], summary["regroups"]) == ("complete", 0)
    assert summary[metric] > minimum


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        ("auc", "regularization"),
        ("fair", "uniformity"),
        ("robust", "radius"),
        *(("quadratic", name) for name in ("dimension", "condition", "skew", "noise")),
    ],
)
def test_negative_hyperparameter_is_rejected(problem, name):
    with pytest.raises(InputError, match=f"{name} .* got -1"):
        simulate(problem=problem, **{name: -1})
