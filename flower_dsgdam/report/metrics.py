"""Selects and formats the metrics in metrics records."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flower_dsgdam.errors import InputError, format_suggestion
from flower_dsgdam.metrics.specs import (
    DIAGNOSTIC_SPECS,
    MetricDirection,
    MetricScale,
    MetricSpec,
    resolve_metric_spec,
)
from flower_dsgdam.report.formatting import MISSING_VALUE
from flower_dsgdam.storage.metrics_log import RESERVED_KEYS

_DEFAULT_METRIC_ORDER = ("test_auc", "test_accuracy", "worst_class_accuracy", "distance")
"""Applies after the declared order. Runs of release 0.1.0 have no declarations."""
_MAX_MAIN_METRICS = 3


def get_float(record: Mapping[str, Any], key: str) -> float:
    """`record[key]`, or NaN if it is missing or not a finite number."""
    value = record.get(key)
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    return math.nan


def get_problem_metrics(
    records: Iterable[Mapping[str, Any]], declared_specs: Sequence[MetricSpec] = ()
) -> list[MetricSpec]:
    """The problem's metrics that have a value in some record, most important first."""
    measured_names = {
        key: None
        for record in records
        for key in record
        if key not in RESERVED_KEYS and not math.isnan(get_float(record, key))
    }
    names = (*(spec.name for spec in declared_specs), *_DEFAULT_METRIC_ORDER, *measured_names)
    return [
        resolve_metric_spec(name, declared_specs)
        for name in dict.fromkeys(names)
        if name in measured_names
    ]


def select_metric(
    records: Iterable[Mapping[str, Any]],
    requested_name: str | None = None,
    declared_specs: Sequence[MetricSpec] = (),
) -> MetricSpec:
    """The metric `requested_name`, which `records` must contain, or by default the main metric."""
    problem_metrics = get_problem_metrics(records, declared_specs)
    names = [spec.name for spec in (*problem_metrics, *DIAGNOSTIC_SPECS)]
    if requested_name and problem_metrics and requested_name not in names:
        raise InputError(
            f"metric must be one that the runs record, got '{requested_name}'; "
            f"{format_suggestion(requested_name, names)}"
        )
    return resolve_metric_spec(requested_name or names[0], declared_specs)


def get_direction_sign(metric: MetricSpec) -> int:
    """1 if `metric` is maximized and −1 if it is minimized. Raises InputError if neither."""
    if metric.direction is MetricDirection.NONE:
        raise InputError(
            f"metric '{metric.name}' has no direction, so it cannot rank runs; add "
            f"MetricSpec('{metric.name}', 'minimize'), or 'maximize', to the problem's "
            "metric_specs, or set metric to another one, such as gradient_norm."
        )
    return 1 if metric.direction is MetricDirection.MAXIMIZE else -1


def format_name(metric: MetricSpec) -> str:
    """Such as 'test AUC' for `test_auc`."""
    name = " ".join("AUC" if token == "auc" else token for token in metric.name.split("_"))
    return name.replace("worst class", "worst-class")


def format_value(metric: MetricSpec, value: float) -> str:
    """Four decimals on the unit interval, and otherwise four significant digits."""
    if math.isnan(value):
        return MISSING_VALUE
    return f"{value:.4f}" if metric.scale is MetricScale.UNIT_INTERVAL else f"{value:.4g}"


def format_main_metrics(
    record: Mapping[str, Any], declared_specs: Sequence[MetricSpec] = ()
) -> list[str]:
    """Strings such as 'test AUC 0.8991'. Without a problem metric, gives the gradient norm."""
    main_metrics = get_problem_metrics([record], declared_specs) or [select_metric([record])]
    return [
        f"{format_name(metric)} {format_value(metric, value)}"
        for metric in main_metrics[:_MAX_MAIN_METRICS]
        if not math.isnan(value := get_float(record, metric.name))
    ]
