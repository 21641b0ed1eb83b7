import pytest

from flower_dsgdam.metrics.specs import MetricSpec, resolve_metric_spec
from flower_dsgdam.report.summary_table import (
    Failure,
    build_summary_rows,
    format_target,
    render_text_table,
    select_panel_metrics,
)

DIVERGED = {"status": "failed", "failure_kind": "diverged", "reason": "The norms grew."}
AUC, DISTANCE = resolve_metric_spec("test_auc"), resolve_metric_spec("distance")


def test_rows_have_mean_standard_deviation_and_steps_to_target(make_run):
    panel = {
        "best": [make_run([0.5, 0.896, 0.89, 0.89]), make_run([0.5, 0.6, 0.7, 0.91])],
        "slow": [make_run([0.5, 0.884])],
        "mixed": [make_run([0.5, 0.896]), make_run([0.5, 0.6])],
        "unstable": [make_run([0.5, 0.95]), make_run([0.5, 0.1], **DIVERGED)],
    }
    best, slow, mixed, unstable = build_summary_rows(panel, AUC)
    assert (best.final_value, best.steps_to_target) == ("0.9000 ± 0.0141", "20 ± 14")
    assert best.is_best
    assert (slow.final_value, slow.steps_to_target) == ("0.8840", "not reached")
    assert mixed.steps_to_target == "10 (1 of 2 seeds)"
    assert (unstable.final_value, unstable.is_best) == ("0.9500", False)
    assert unstable.failure_counts == {Failure.DIVERGED: "1 of 2 diverged"}


def test_failures_are_counted_by_type(make_run):
    statuses = [{"status": "partial"}, {"status": "failed"}, DIVERGED, DIVERGED, {}]
    (row,) = build_summary_rows({"curve": [make_run([0.5], **status) for status in statuses]}, AUC)
    expected = ["2 of 5 diverged", "1 of 5 failed", "1 of 5 partial"]
    assert list(row.failure_counts.values()) == expected


@pytest.mark.parametrize(
    ("name", "declared_specs", "expected"),
    [
        ("distance", [], [True, False]),
        ("custom", [], [False, False]),
        ("custom", [MetricSpec("custom", "minimize")], [True, False]),
        ("distance", [MetricSpec("distance", "maximize")], [False, True]),
        ("distance", [MetricSpec("distance", "none", "unit-interval")], [False, False]),
    ],
)
def test_best_curve_follows_the_metric_direction(make_run, name, declared_specs, expected):
    panel = {
        "low": [make_run([0.1], name, declared_specs)],
        "high": [make_run([0.2], name, declared_specs)],
    }
    metric = select_panel_metrics({"panel": panel}, None)["panel"]
    assert [row.is_best for row in build_summary_rows(panel, metric)] == expected


def test_target_is_the_best_curves_final_value_on_the_same_seed(make_run):
    (row,) = build_summary_rows({"curve": [make_run([0.5, 0.7]), make_run([0.5, 0.9])]}, AUC)
    assert row.steps_to_target == "10 ± 0"


@pytest.mark.parametrize(
    ("metric", "fast_values", "slow_values"),
    [
        (DISTANCE, [1, 1e-3, 1e-7, 1e-9], [1, 1e-5]),
        (MetricSpec("error", "minimize", "unit-interval"), [0.5, 0.2, 0.104, 0.1], [0.5, 0.106]),
    ],
)
def test_target_of_a_minimized_metric_is_an_upper_bound(make_run, metric, fast_values, slow_values):
    panel = {
        "fast": [make_run(fast_values, metric.name)],
        "slow": [make_run(slow_values, metric.name)],
    }
    rows = build_summary_rows(panel, metric)
    assert [row.steps_to_target for row in rows] == ["20", "not reached"]


@pytest.mark.parametrize("scale", ["linear", "logarithmic"])
def test_unbounded_maximized_metric_has_no_target(scale):
    assert format_target(MetricSpec("reward", "maximize", scale)) == ""


def test_text_table_aligns_columns_by_display_width(make_run):
    panel = {"ascii": [make_run([1, 1e-7], "distance")], "病院": [make_run([1, 0.5], "distance")]}
    assert render_text_table({"ring": panel}, None, {("ring", "ascii"): "eta = 1"}).split("\n") == [
        "ring     final distance  steps to 1e-6  gradients  data sent",
        "  ascii  1e-07           10             300        12 kB      eta = 1",
        "  病院   0.5             not reached    300        12 kB",
    ]


def test_text_table_prints_user_text_verbatim_in_any_terminal(make_run, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    text = "[/bold] [red]x :smile: " + "long " * 40 + "label"
    table = render_text_table({text: {text: [make_run([1], "[/x]")]}}, None, {(text, text): text})
    assert (table.count(text), table.count("\n")) == (3, 1)
    assert "final [/x]" in table
    assert "\x1b" not in table
