import numpy as np
import pytest
from matplotlib.figure import Figure

from flower_dsgdam.metrics.specs import MetricSpec, resolve_metric_spec
from flower_dsgdam.report.plots import aggregate_curve, draw_curves

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
DIVERGED = {"status": "failed", "failure_kind": "diverged", "reason": "The norms grew."}
AUC, DISTANCE = resolve_metric_spec("test_auc"), resolve_metric_spec("distance")


@pytest.fixture
def axes():
    return Figure().add_subplot()


def test_seeds_are_averaged_at_their_common_steps(make_run):
    runs = [make_run([1, None, 3, 9]), make_run([3, 4, 7])]
    curve = aggregate_curve(runs, "gradients", "test_auc")
    np.testing.assert_array_equal(
        [curve.x, curve.mean, curve.minimum, curve.maximum], [[0, 200], [2, 5], [1, 3], [3, 7]]
    )


def test_diverged_seed_changes_neither_the_limits_nor_the_mean(axes, make_run):
    runs = [make_run([1, 0.1, 0.01], "distance"), make_run([1, 1e200], "distance", **DIVERGED)]
    draw_curves(axes, {0: runs}, "step", DISTANCE)
    assert axes.get_yscale() == "log"
    assert axes.get_ylim() == pytest.approx((0.01, 1), rel=0.3)
    assert list(axes.lines[0].get_ydata()) == [1, 0.1, 0.01]


def test_curve_with_only_diverged_seeds_extends_the_upper_limit(axes, make_run):
    stable, diverged = make_run([1, 1e-8], "distance"), make_run([1, 1e200], "distance", **DIVERGED)
    draw_curves(axes, {0: [stable], 1: [diverged]}, "step", DISTANCE)
    assert 1e3 < axes.get_ylim()[1] < 1e6


def test_limits_exclude_the_score_at_step_zero_even_if_its_cost_is_nonzero(axes, make_run):
    run = make_run([0.5, 0.88, 0.89, 0.9])
    run.metrics[0]["gradients"] = 10
    draw_curves(axes, {0: [run], 1: [run]}, "gradients", AUC)
    assert axes.get_ylim()[0] > 0.87


@pytest.mark.parametrize(
    ("name", "scale", "expected"), [("gap", "logarithmic", "log"), ("distance", "linear", "linear")]
)
def test_y_axis_has_the_declared_scale(axes, make_run, name, scale, expected):
    draw_curves(axes, {0: [make_run([1, 0.1], name)]}, "step", MetricSpec(name, "minimize", scale))
    assert axes.get_yscale() == expected


@pytest.mark.parametrize("ratio", [1, 1.01, 3, 9, 30, 500, 2000, 1e7, 1e16, 1e90])
def test_logarithmic_axis_has_three_to_nine_ticks(axes, make_run, ratio):
    draw_curves(axes, {0: [make_run([0.7 * ratio, 0.7], "distance")]}, "step", DISTANCE)
    bottom, top = axes.get_ylim()
    assert 3 <= sum(bottom <= tick <= top for tick in axes.get_yticks()) <= 9


def test_coinciding_curves_have_markers_at_different_points(axes, make_run):
    run = make_run(np.linspace(0.5, 0.9, 21).tolist())
    draw_curves(axes, {index: [run] for index in range(5)}, "step", AUC)
    marked_indices = [range(21)[line.get_markevery()] for line in axes.lines]
    assert all(3 <= len(indices) <= 4 for indices in marked_indices)
    assert len(set().union(*marked_indices)) == sum(map(len, marked_indices))
