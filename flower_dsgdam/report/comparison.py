"""The figures and the HTML report of a comparison."""

import math
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from flower_dsgdam.atomic_files import write_atomically
from flower_dsgdam.errors import InputError
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.report.formatting import pluralize
from flower_dsgdam.report.html import to_data_url, write_page
from flower_dsgdam.report.metrics import format_name
from flower_dsgdam.report.plots import (
    MUTED_COLOR,
    TEXT_COLOR,
    X_LABELS,
    draw_curves,
    get_line_style,
)
from flower_dsgdam.report.summary_table import (
    Annotations,
    Panel,
    Panels,
    build_summary_rows,
    format_target,
    get_common_failure,
    select_panel_metrics,
)

_X_KEYS_BY_FILE = {
    "steps.png": "step",
    "gradients.png": "gradients",
    "bytes.png": "bytes_sent",
    "seconds.png": "seconds",
}
_MAX_LEGEND_LINE_LENGTH = 60


def write_comparison(
    output_directory: Path,
    title: str,
    panels: Panels,
    metric_name: str | None = None,
    annotations: Annotations | None = None,
) -> Path:
    """Write `steps.png`, `gradients.png`, `bytes.png`, `seconds.png` and `report.html`.

    Parameters
    ----------
    panels
        The runs, one for each seed, by panel title and curve label.
    metric_name
        A key of `metrics.jsonl`. By default each panel shows its problem's main metric.
    """
    run_count = sum(len(runs) for panel in panels.values() for runs in panel.values())
    if not run_count:
        raise InputError("panels contains no runs to compare; pass at least one.")
    panel_metrics = select_panel_metrics(panels, metric_name)
    figure_urls = {}
    for file_name, x_key in _X_KEYS_BY_FILE.items():
        buffer = BytesIO()
        _plot_panels(panels, panel_metrics, x_key).savefig(buffer, format="png", dpi=150)
        write_atomically(output_directory / file_name, buffer.getvalue())
        figure_urls[X_LABELS[x_key]] = to_data_url(buffer.getvalue(), "image/png")
    return write_page(
        output_directory,
        "comparison.html",
        title=title,
        run_count=pluralize(run_count, "run"),
        panel_metrics=panel_metrics,
        rows={
            panel_title: build_summary_rows(panels[panel_title], metric)
            for panel_title, metric in panel_metrics.items()
        },
        colors={
            (panel_title, label): get_line_style(index)["color"]
            for panel_title, labels in _get_legend_labels(panels).items()
            for index, label in enumerate(labels)
        },
        annotations=annotations or {},
        figure_urls=figure_urls,
        format_name=format_name,
        format_target=format_target,
    )


def _get_legend_labels(panels: Panels) -> dict[str, list[str]]:
    """Each panel's labels, by style index. If any label repeats, all panels share one list."""
    labels = [label for panel in panels.values() for label in panel]
    unique_labels = list(dict.fromkeys(labels))
    is_shared = len(unique_labels) < len(labels)
    return {title: unique_labels if is_shared else list(panel) for title, panel in panels.items()}


def _plot_panels(panels: Panels, panel_metrics: Mapping[str, MetricSpec], x_key: str) -> Figure:
    legend_labels = _get_legend_labels(panels)
    labels = next(iter(legend_labels.values()))
    has_shared_legend = all(panel_labels == labels for panel_labels in legend_labels.values())
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    width, panel_height = {1: (8.0, 4.0), 2: (10.0, 3.4), 3: (11.5, 3.1)}[column_count]
    legend_row_count = _count_legend_rows(labels, panels, width) if has_shared_legend else 0
    figure = Figure((width, row_count * panel_height + 0.25 * legend_row_count + 0.2))
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.06)
    for subplot_index, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, column_count, subplot_index)
        metric = panel_metrics[title]
        runs_by_style = {legend_labels[title].index(label): runs for label, runs in panel.items()}
        draw_curves(axes, runs_by_style, x_key, metric)
        wrapped_title = fill(title, 110 // column_count)
        axes.set_title(wrapped_title, loc="left", color=TEXT_COLOR, fontsize=11, parse_math=False)
        axes.set_ylabel(format_name(metric), color=MUTED_COLOR, fontsize=9.5, parse_math=False)
        if not has_shared_legend:
            _add_legend(
                axes, legend_labels[title], [panel], loc="best", fontsize=9, edgecolor="none"
            )
    if has_shared_legend:
        _add_legend(
            figure,
            labels,
            list(panels.values()),
            loc="outside lower center",
            ncols=math.ceil(len(labels) / legend_row_count),
            frameon=False,
        )
    return figure


def _count_legend_rows(labels: list[str], panels: Panels, figure_width: float) -> int:
    """An estimate from the label lengths. Widths are in inches."""
    has_failure = any(
        get_common_failure(runs) for panel in panels.values() for runs in panel.values()
    )
    max_length = max(map(len, labels), default=0) + len("(diverged)") * has_failure
    entry_width = 0.7 + 0.08 * min(max_length, _MAX_LEGEND_LINE_LENGTH)
    return math.ceil(len(labels) / max(1, figure_width // entry_width))


def _add_legend(
    parent: Figure | Axes, labels: list[str], panels: list[Panel], **legend_options: Any
) -> None:
    failures = [
        get_common_failure([run for panel in panels for run in panel.get(label, ())])
        for label in labels
    ]
    handles = [
        Line2D([], [], **get_line_style(index, failed=failure is not None))
        for index, failure in enumerate(failures)
    ]
    legend = parent.legend(handles, [" "] * len(labels), **legend_options)
    # `legend()` would parse $ as mathtext and drop a label that starts with an underscore.
    for text, label, failure in zip(legend.get_texts(), labels, failures, strict=True):
        text.set(
            text=fill(f"{label} ({failure})" if failure else label, _MAX_LEGEND_LINE_LENGTH),
            parse_math=False,
            color=TEXT_COLOR,
        )
