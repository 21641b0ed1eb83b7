"""The HTML report of one run."""

from pathlib import Path

from matplotlib.figure import Figure

from flower_dsgdam.metrics.specs import DIAGNOSTIC_SPECS, MetricSpec
from flower_dsgdam.report import metrics
from flower_dsgdam.report.formatting import MISSING_VALUE, format_bytes, format_duration
from flower_dsgdam.report.html import to_svg_url, write_page
from flower_dsgdam.report.plots import draw_curves
from flower_dsgdam.report.record import RunRecord
from flower_dsgdam.report.topology_plot import plot_topology
from flower_dsgdam.report.topology_summary import summarize_topology
from flower_dsgdam.storage.summary import RunSummary
from flower_dsgdam.topology import Topology


def write_report(run_directory: Path) -> Path:
    """Write `report.html` from the files in `run_directory`, and return its path."""
    run = RunRecord.read(run_directory)
    summary = run.parsed_summary
    topology_file, settings_file = run_directory / "topology.json", run_directory / "settings.toml"
    topology = Topology.from_json(topology_file.read_bytes()) if topology_file.exists() else None
    problem_metrics = metrics.get_problem_metrics(run.metrics, run.metric_specs)
    plotted_metrics = [*problem_metrics, *DIAGNOSTIC_SPECS] if run.metrics else []
    column_count = 3 if len(plotted_metrics) % 3 == 0 else 2
    return write_page(
        run_directory,
        "run.html",
        title=run_directory.resolve().name,
        summary=summary,
        tiles=_format_tiles(run),
        chart_urls={
            metrics.format_name(metric): to_svg_url(_plot_metric(run, metric, column_count))
            for metric in plotted_metrics
        },
        column_count=column_count,
        topology_url=topology
        and to_svg_url(plot_topology(topology, set(summary.unrepresented_workers))),
        topology_summary=topology and summarize_topology(topology),
        costs=_format_costs(summary),
        hyperparameters={
            name: _format_hyperparameter(value)
            for name, value in (summary.hyperparameters or {}).items()
        },
        settings=settings_file.read_text("utf-8") if settings_file.exists() else None,
    )


def _format_tiles(run: RunRecord) -> dict[str, str]:
    record, summary = run.final_record, run.parsed_summary
    final_metrics = metrics.get_problem_metrics([record], run.metric_specs)
    # A failed run saves no model, so its last metrics describe no result.
    final_metrics = [] if run.failed else final_metrics or [metrics.select_metric([record])]
    return {
        metrics.format_name(metric): metrics.format_value(
            metric, metrics.get_float(record, metric.name)
        )
        for metric in final_metrics
    } | {
        "steps": f"{summary.step_count:,}",
        "workers": f"{summary.worker_count:,}",
        "training time": format_duration(summary.train_seconds),
        "data sent": format_bytes(summary.bytes_sent),
    }


def _format_costs(summary: RunSummary) -> dict[str, str]:
    return {
        "gradients evaluated": f"{summary.gradient_count:,}",
        "exchanges": f"{summary.exchange_count:,}",
        "bytes sent": f"{summary.bytes_sent:,}",
        "regroups": f"{summary.regroup_count:,}",
    }


def _format_hyperparameter(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_hyperparameter(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_hyperparameter, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return MISSING_VALUE if value is None else str(value)


def _plot_metric(run: RunRecord, metric: MetricSpec, column_count: int) -> Figure:
    width, height = (3.4, 2.6) if column_count == 3 else (5.2, 2.9)
    figure = Figure(figsize=(width, height))
    # The margins are fixed, in inches, because a layout engine would draw the figure twice.
    figure.subplots_adjust(0.58 / width, 0.46 / height, 1 - 0.2 / width, 1 - 0.08 / height)
    draw_curves(figure.add_subplot(), {0: [run]}, "step", metric)
    return figure
