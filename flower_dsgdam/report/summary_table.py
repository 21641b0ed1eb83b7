"""The table of a comparison: each curve's final metric, steps to a target value, and cost."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from io import StringIO
from statistics import fmean, stdev

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.report import metrics
from flower_dsgdam.report.formatting import (
    MISSING_VALUE,
    format_bytes,
    format_count,
    format_duration,
)
from flower_dsgdam.report.record import RunRecord
from flower_dsgdam.storage.summary import RunStatus

SCORE_TOLERANCE = 0.005
CONVERGENCE_THRESHOLD = 1e-6
_UNLIMITED_WIDTH = 1_000_000

Panel = Mapping[str, Sequence[RunRecord]]
"""The runs of each curve, one for each seed, by the curve's label."""
Panels = Mapping[str, Panel]
Annotations = Mapping[tuple[str, str], str]
"""Text to print in a curve's row, by panel title and curve label."""


class Failure(StrEnum):
    """Why a run is not complete. Each value is also a CSS class."""

    DIVERGED = "diverged"
    FAILED = "failed"
    PARTIAL = "partial"


class _Target(StrEnum):
    """The criterion that a table counts steps to. Each value is the column's heading."""

    NEAR_BEST = f"steps to within {SCORE_TOLERANCE} of the best"
    CONVERGED = f"steps to {CONVERGENCE_THRESHOLD:.0e}".replace("e-0", "e-")


@dataclass(frozen=True)
class TableRow:
    """The formatted cells of one curve."""

    label: str
    seed_count: int
    final_value: str
    is_best: bool
    steps_to_target: str
    gradient_count: str
    bytes_sent: str
    train_time: str
    failure_counts: dict[Failure, str]
    reasons: list[str]


def build_summary_rows(panel: Panel, metric: MetricSpec) -> list[TableRow]:
    """A row for each curve. Failed runs are counted, and are excluded from all statistics."""
    best_labels = _find_best_labels(panel, metric)
    best_runs = panel[best_labels[0]] if best_labels else []
    return [
        TableRow(
            label=label,
            seed_count=len(runs),
            final_value=_format_mean_and_deviation(_get_final_values(runs, metric.name), metric),
            is_best=label in best_labels,
            steps_to_target=_format_steps_to_target(runs, best_runs, metric),
            gradient_count=format_count(_compute_final_mean(runs, "gradients")),
            bytes_sent=format_bytes(_compute_final_mean(runs, "bytes_sent")),
            train_time=format_duration(_compute_final_mean(runs, "train_seconds")),
            failure_counts=_format_failure_counts(runs),
            reasons=list(dict.fromkeys(filter(None, (run.parsed_summary.reason for run in runs)))),
        )
        for label, runs in panel.items()
    ]


def get_common_failure(runs: Sequence[RunRecord]) -> Failure | None:
    """None unless all of `runs` failed."""
    if not runs or not all(run.failed for run in runs):
        return None
    return Failure.DIVERGED if all(run.diverged for run in runs) else Failure.FAILED


def format_target(metric: MetricSpec) -> str:
    """The heading of the steps-to-target column, or '' if `metric` has no target."""
    return str(_get_target(metric) or "")


def select_panel_metrics(panels: Panels, metric_name: str | None) -> dict[str, MetricSpec]:
    """Each panel's metric, by title: `metric_name`, or by default its problem's main metric."""
    selected = {}
    for title, panel in panels.items():
        runs = [run for curve_runs in panel.values() for run in curve_runs]
        records = (record for run in runs for record in run.metrics)
        declared_specs = [spec for run in runs for spec in run.metric_specs]
        selected[title] = metrics.select_metric(records, metric_name, declared_specs)
    return selected


def render_text_table(panels: Panels, metric_name: str | None, annotations: Annotations) -> str:
    """A plain-text table for each panel, with one line for each curve."""
    blocks = []
    for title, metric in select_panel_metrics(panels, metric_name).items():
        target = format_target(metric)
        rows = [[title, f"final {metrics.format_name(metric)}", target, "gradients", "data sent"]]
        for row in build_summary_rows(panels[title], metric):
            steps = row.steps_to_target if target else ""
            comments = [annotations.get((title, row.label)), *row.failure_counts.values()]
            cells = [f"  {row.label}", row.final_value, steps, row.gradient_count, row.bytes_sent]
            rows.append([*cells, ", ".join(filter(None, comments))])
        blocks.append(_render_grid(rows))
    return "\n\n".join(blocks)


def _render_grid(rows: Sequence[Sequence[str]]) -> str:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))  # Rich parses markup and emoji codes in a str, not a Text.
    buffer = StringIO()
    console = Console(
        file=buffer, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _get_target(metric: MetricSpec) -> _Target | None:
    if metric.scale is MetricScale.UNIT_INTERVAL and metric.direction is not MetricDirection.NONE:
        return _Target.NEAR_BEST
    if metric.scale is MetricScale.LOGARITHMIC and metric.direction is MetricDirection.MINIMIZE:
        return _Target.CONVERGED
    return None


def _find_best_labels(panel: Panel, metric: MetricSpec) -> list[str]:
    """The curves with the best final mean. A failed seed excludes a curve: its mean is biased."""
    if metric.direction is MetricDirection.NONE:
        return []
    scores = {
        label: metrics.get_direction_sign(metric) * _compute_final_mean(runs, metric.name)
        for label, runs in panel.items()
        if not any(run.failed for run in runs)
    }
    best_score = max((score for score in scores.values() if not math.isnan(score)), default=None)
    return [label for label, score in scores.items() if score == best_score]


def _get_final_values(runs: Sequence[RunRecord], key: str) -> list[float]:
    values = (metrics.get_float(run.final_record, key) for run in runs if not run.failed)
    return [value for value in values if not math.isnan(value)]


def _compute_final_mean(runs: Sequence[RunRecord], key: str) -> float:
    return fmean(_get_final_values(runs, key) or [math.nan])


def _format_mean_and_deviation(values: list[float], metric: MetricSpec) -> str:
    mean = metrics.format_value(metric, fmean(values or [math.nan]))
    if len(values) < 2:
        return mean
    deviation_format = ".4f" if metric.scale is MetricScale.UNIT_INTERVAL else ".2g"
    return f"{mean} ± {stdev(values):{deviation_format}}"


def _format_steps_to_target(
    runs: Sequence[RunRecord], best_runs: Sequence[RunRecord], metric: MetricSpec
) -> str:
    if (target := _get_target(metric)) is None:
        return MISSING_VALUE
    if target is _Target.CONVERGED:
        thresholds = [CONVERGENCE_THRESHOLD] * len(runs)
    else:
        # Each seed has its own test split, so it is compared with the best curve on that seed.
        margin = metrics.get_direction_sign(metric) * SCORE_TOLERANCE
        best_values = (metrics.get_float(run.final_record, metric.name) for run in best_runs)
        thresholds = [value - margin for value in best_values]
    first_steps = [
        _find_first_step(run, metric, threshold)
        for run, threshold in zip(runs, thresholds, strict=False)
        if not run.failed
    ]
    if not first_steps:
        return MISSING_VALUE
    steps = [step for step in first_steps if step is not None]
    if not steps:
        return "not reached"
    deviation = f" ± {stdev(steps):,.0f}" if len(steps) > 1 else ""
    fraction = f" ({len(steps)} of {len(first_steps)} seeds)" if None in first_steps else ""
    return f"{fmean(steps):,.0f}{deviation}{fraction}"


def _find_first_step(run: RunRecord, metric: MetricSpec, threshold: float) -> int | None:
    """The first step at which `metric` equals `threshold` or is better."""
    sign = metrics.get_direction_sign(metric)
    for step, record in run.records_by_step.items():
        if sign * metrics.get_float(record, metric.name) >= sign * threshold:
            return step
    return None


def _format_failure_counts(runs: Sequence[RunRecord]) -> dict[Failure, str]:
    counts = Counter(map(_get_failure, runs))
    return {
        failure: f"{counts[failure]} of {len(runs)} {failure}"
        for failure in Failure
        if counts[failure]
    }


def _get_failure(run: RunRecord) -> Failure | None:
    if run.parsed_summary.status is RunStatus.PARTIAL:
        return Failure.PARTIAL
    return get_common_failure([run])
