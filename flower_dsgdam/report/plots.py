"""Plots a metric against steps or cost, for one run or for several curves over several seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, Locator, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from flower_dsgdam.metrics.specs import MetricScale, MetricSpec
from flower_dsgdam.report.metrics import get_float
from flower_dsgdam.report.record import RunRecord

TEXT_COLOR, MUTED_COLOR, GRID_COLOR, ERROR_COLOR = "#1c2430", "#5b6675", "#e3e7ed", "#b42318"
# Six colors of the Okabe–Ito palette and two of Tol's, which are colorblind-safe.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
_MARKERS = "os^Dv<>pP"
_LINE_STYLES = ("solid", "dashed", "dashdot")
_MARKERS_PER_CURVE = 4
X_LABELS = {
    "step": "steps",
    "gradients": "gradients evaluated",
    "bytes_sent": "bytes sent",
    "seconds": "seconds",
}
# Matplotlib's transforms overflow on the values that a diverging run records.
_MAX_MAGNITUDE = 1e100

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """The mean, minimum and maximum of a metric over some runs."""

    x: FloatArray
    mean: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    includes_step_zero: bool


def aggregate_curve(runs: Sequence[RunRecord], x_key: str, y_key: str) -> Curve:
    """Average both coordinates at each step at which all of `runs` have values for them."""
    logs = [run.records_by_step for run in runs]
    steps = [step for step in logs[0] if all(step in log for log in logs)]
    x, y = (
        np.array([[get_float(log[step], key) for step in steps] for log in logs])
        for key in (x_key, y_key)
    )
    is_valid = ~np.isnan(x + y).any(axis=0)
    x, y = x[:, is_valid], y[:, is_valid].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    includes_step_zero = steps[:1] == [0] and bool(is_valid[0])
    return Curve(x.mean(axis=0), y.mean(axis=0), y.min(axis=0), y.max(axis=0), includes_step_zero)


def get_line_style(style_index: int, failed: bool = False) -> dict[str, Any]:
    """The `Line2D` properties of the curve at `style_index` in the legend."""
    color = COLORS[style_index % len(COLORS)]
    if failed:
        return {"color": color, "linestyle": "dotted", "marker": "x", "markeredgewidth": 1.7}
    return {
        "color": color,
        "linestyle": _LINE_STYLES[style_index // len(COLORS) % len(_LINE_STYLES)],
        "linewidth": 1.6,
        "marker": _MARKERS[style_index % len(_MARKERS)],
        "markersize": 4,
    }


def draw_curves(
    axes: Axes, runs_by_style: Mapping[int, Sequence[RunRecord]], x_key: str, metric: MetricSpec
) -> None:
    """Draw a curve for each group of runs, in the style of its index.

    A failed run is excluded from its group's mean, and is drawn dotted with × markers. It may
    exceed the axis limits, which are fitted to the other runs.
    """
    mean_curves: dict[int, Curve] = {}
    failed_curves: list[tuple[int, Curve]] = []
    for index, runs in runs_by_style.items():
        if finished_runs := [run for run in runs if not run.failed]:
            mean_curves[index] = aggregate_curve(finished_runs, x_key, metric.name)
        failed_curves += [
            (index, aggregate_curve([run], x_key, metric.name)) for run in runs if run.failed
        ]
    style_indices, curve_count = list(runs_by_style), len(runs_by_style)

    fitted_curves = [curve for curve in mean_curves.values() if len(curve.x)]
    fitted_curves = fitted_curves or [curve for _, curve in failed_curves]
    has_positive_value = any((curve.mean > 0).any() for curve in fitted_curves)
    is_log_scale = metric.scale is MetricScale.LOGARITHMIC and has_positive_value
    if is_log_scale:
        axes.set_yscale("log", nonpositive="mask")
    # The score of an untrained model would compress the differences between the curves.
    exclude_step_zero = metric.scale is MetricScale.UNIT_INTERVAL and curve_count > 1
    _set_limits(axes, fitted_curves, is_log_scale, exclude_step_zero)
    if is_log_scale:
        _extend_upper_limit(
            axes, [curve for index, curve in failed_curves if index not in mean_curves]
        )
    _style_axes(axes, x_key, is_log_scale)

    bottom, top = axes.get_ylim()
    band_alpha = min(0.16, 0.45 / max(1, curve_count))  # The opacity of overlapping bands adds up.
    for index, curve in mean_curves.items():
        style = get_line_style(index)
        if (curve.minimum != curve.maximum).any():
            band = curve.minimum.clip(bottom), curve.maximum
            axes.fill_between(curve.x, *band, color=style["color"], alpha=band_alpha, linewidth=0)
        # A logarithmic axis cannot show zero. Dropping such points keeps the line connected.
        is_visible = curve.mean > (0 if is_log_scale else -np.inf)
        x, y = curve.x[is_visible], curve.mean[is_visible]
        markevery = _get_marker_slice(len(x), style_indices.index(index), curve_count)
        axes.plot(x, y, markevery=markevery, **style)
    for index, curve in failed_curves:
        style = get_line_style(index, failed=True)
        markevery = _get_marker_slice(len(curve.x), style_indices.index(index), curve_count)
        axes.plot(curve.x, curve.mean, markevery=markevery, **style)
        last_point = curve.x[-1:].clip(max=axes.get_xlim()[1]), curve.mean[-1:].clip(bottom, top)
        axes.plot(*last_point, clip_on=False, in_layout=False, **style)


def _get_marker_slice(point_count: int, curve_index: int, curve_count: int) -> slice:
    """The `markevery` of a curve. Offsets differ, so that coinciding curves remain visible."""
    if curve_count == 1 and point_count >= _MARKERS_PER_CURVE:
        return slice(0)
    stride = math.ceil(point_count / _MARKERS_PER_CURVE) or 1
    return slice(int(stride * (curve_index + 0.5) / curve_count), None, stride)


def _set_limits(
    axes: Axes, curves: list[Curve], is_log_scale: bool, exclude_step_zero: bool
) -> None:
    bands = [np.empty(0)]
    for curve in curves:
        start = int(exclude_step_zero and len(curve.x) > 2 and curve.includes_step_zero)
        bands += [curve.minimum[start:], curve.maximum[start:]]
    values = np.concatenate(bands)
    values = np.log10(values[values > 0].clip(1 / _MAX_MAGNITUDE)) if is_log_scale else values
    if not len(values):
        axes.text(
            0.5, 0.5, "not measured", color=MUTED_COLOR, ha="center", transform=axes.transAxes
        )
        values = np.array([0.0, 1.0])
    margin = 0.05 * np.ptp(values) if np.ptp(values) > 1e-9 * abs(values[0]) else 0
    margin = margin or 0.05 * abs(values[0]) or 0.05
    limits = np.array([values.min() - margin, values.max() + margin])
    axes.set_ylim(*(10**limits if is_log_scale else limits))
    axes.set_xlim(0, 1.02 * max((curve.x.max(initial=0) for curve in curves), default=0) or 1)


def _extend_upper_limit(axes: Axes, failed_curves: list[Curve]) -> None:
    """Reserve up to a third of a logarithmic axis for curves on which every seed failed."""
    bottom, top = axes.get_ylim()
    max_value = max((curve.mean.max(initial=0) for curve in failed_curves), default=0)
    axes.set_ylim(bottom, max(top, min(2 * max_value, top * math.sqrt(top / bottom))))


def _style_axes(axes: Axes, x_key: str, is_log_scale: bool) -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(MUTED_COLOR)
    axes.grid(color=GRID_COLOR, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, pad=5, labelsize=9, labelcolor=MUTED_COLOR)
    axes.set_xlabel(X_LABELS[x_key], color=MUTED_COLOR, fontsize=9.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x_key != "seconds"))
    axes.xaxis.set_major_formatter(EngFormatter("B") if x_key == "bytes_sent" else _format_x_tick)
    # The default formatter of a logarithmic axis uses mathtext, whose parser is slow.
    axes.yaxis.set_major_formatter(_format_y_tick)
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(_select_y_locator(*axes.get_ylim(), is_log_scale))


def _select_y_locator(bottom: float, top: float, is_log_scale: bool) -> Locator:
    if not is_log_scale:
        return MaxNLocator(5, steps=[1, 2, 5, 10])
    if top < 10 * bottom:
        return MaxNLocator(5)
    return LogLocator(subs=(1, 2, 5) if top < 1000 * bottom else (1,), numticks=8)


def _format_x_tick(value: float, tick_index: float) -> str:
    for unit, size in (("billion", 1e9), ("M", 1e6)):
        if value >= size:
            return f"{value / size:g} {unit}"
    return f"{value:,g}"


def _format_y_tick(value: float, tick_index: float) -> str:
    return f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
