"""Runs the simulations of a sweep, and writes the report that compares them."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from flower_dsgdam.config.options import read_options, read_toml
from flower_dsgdam.errors import InputError, prefix_errors
from flower_dsgdam.experiments.sweep import (
    MAX_SEEDS,
    Options,
    SweepConfig,
    SweepEntry,
    expand_sweep,
)
from flower_dsgdam.metrics.specs import DIAGNOSTIC_SPECS, MetricScale
from flower_dsgdam.report import metrics
from flower_dsgdam.report.formatting import pluralize
from flower_dsgdam.report.progress import format_summary
from flower_dsgdam.report.record import RunRecord
from flower_dsgdam.runtime.simulator import build_simulation_trainer, run_simulation
from flower_dsgdam.storage.metrics_log import MetricsLog
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.storage.summary import FailureKind
from flower_dsgdam.training.callbacks import MetricsLogCallback
from flower_dsgdam.training.result import build_summary
from flower_dsgdam.training.run_spec import RunSpec, resolve_run_spec

log = logging.getLogger(__name__)

TUNING_SEED_OFFSET = MAX_SEEDS
"""The tuning seed is never a reported one, because the selected run would bias the mean."""


@dataclass
class Comparison:
    """The result of `compare`."""

    title: str
    metric: str | None
    runs: dict[str, dict[str, list[RunRecord]]] = field(default_factory=dict)
    """By panel title and curve label, a run for each seed, with its `summary` and `metrics`."""
    tuned: dict[tuple[str, str], str] = field(default_factory=dict)
    """By panel title and curve label, the selected values of `tune`."""
    complete: bool = False
    """False if the comparison was interrupted. A run that diverged does not affect it."""
    report: Path | None = None


def compare(experiment: str | Path | None = None, /, **options: Any) -> Comparison:
    """Simulate every curve of every panel with every seed.

    The options are the keys of a comparison file, and override those of the `experiment` file. As
    in `simulate`, they may be objects. A list is swept. Nothing is written without `out`.
    """
    if experiment:
        path = Path(experiment)
        file_options = read_toml(path)
        if "out" in file_options:
            # `expand_sweep` resolves the other paths, after it has derived labels from them.
            file_options["out"] = read_options(path)["out"]
        config, entries = expand_sweep(file_options, path.parent, options)
    else:
        config, entries = expand_sweep(options, Path(), {})
    directory = RunDirectory(config.out) if config.out else None
    runner = _SweepRunner(config, entries)

    with ExitStack() as stack:
        if directory:
            stack.enter_context(directory.lock())
            if not directory.is_empty():
                raise InputError(f"{directory.path} is not empty; set out to another directory.")
            # Also runs if a user-defined method raises, so that the previous runs are reported.
            stack.callback(_write_report, runner.result, directory.path)
        validate_sweep(config, entries)
        with suppress(KeyboardInterrupt):
            runner.run_entries(directory.path if directory else None)
    return runner.result


def validate_sweep(config: SweepConfig, entries: Sequence[SweepEntry]) -> None:
    """Raise InputError for an invalid entry. Checks that need no data come first."""
    candidates = []
    for entry in entries:
        with _prefix_errors_with_entry(entry):
            max_seed_offset = TUNING_SEED_OFFSET if entry.is_tuned else config.seeds - 1
            for options in entry.candidates.values():
                _resolve_with_seed_offset(options, max_seed_offset)
                candidates.append((entry, resolve_run_spec(options)))
    log.info("Validating the options of %s.", pluralize(len(entries), "curve"))
    for entry, spec in candidates:
        with _prefix_errors_with_entry(entry):
            _dry_run(spec, config.metric, entry.is_tuned)


def _dry_run(spec: RunSpec, metric_name: str | None, is_tuned: bool) -> None:
    metrics_log = MetricsLog()
    trainer = build_simulation_trainer(spec, [MetricsLogCallback(metrics_log)])
    trainer.setup()
    is_diagnostic = any(metric_name == metric.name for metric in DIAGNOSTIC_SPECS)
    if not is_diagnostic and (metric_name or is_tuned):
        # A problem may return undeclared metrics and omit declared ones, so evaluate it.
        trainer.run(target_step=1)
        metric = metrics.select_metric(metrics_log.records, metric_name, spec.problem.metric_specs)
        if is_tuned:
            metrics.get_direction_sign(metric)  # Raises if the metric has no direction.


def _write_report(result: Comparison, output_directory: Path) -> None:
    from flower_dsgdam.report.comparison import write_comparison  # Imports matplotlib.

    if result.runs:
        title = result.title if result.complete else f"{result.title} (interrupted)"
        result.report = write_comparison(
            output_directory, title, result.runs, result.metric, result.tuned
        )


class _SweepRunner:
    """Updates `result` after each run, so that it is valid after an interruption."""

    def __init__(self, config: SweepConfig, entries: Sequence[SweepEntry]) -> None:
        self.result = Comparison(config.title, config.metric)
        self._entries, self._seed_count = entries, config.seeds

    def run_entries(self, output_directory: Path | None) -> None:
        panel_titles = list(dict.fromkeys(entry.panel for entry in self._entries))
        for index, entry in enumerate(self._entries, 1):
            log.info("%d/%d %s: %s", index, len(self._entries), entry.panel, entry.label)
            relative_path = Path(
                "runs",
                _format_directory_name(panel_titles.index(entry.panel) + 1, entry.panel),
                _format_directory_name(index, entry.label),
            )
            self._run_seeds(entry, output_directory and output_directory / relative_path)
        self.result.complete = True

    def _run_seeds(self, entry: SweepEntry, curve_directory: Path | None) -> None:
        options = self._select_candidate(entry)
        for seed_offset in range(self._seed_count):
            spec = _resolve_with_seed_offset(options, seed_offset)
            seed = spec.config.seed
            if curve_directory:
                run_directory = curve_directory / f"seed-{seed}"
                spec = resolve_run_spec(options | {"seed": seed, "out": run_directory})
            run = _simulate_run(spec)
            self.result.runs.setdefault(entry.panel, {}).setdefault(entry.label, []).append(run)
            summary = format_summary(run.parsed_summary, run.metric_specs)
            log.info("  seed %d: %s", seed, summary.replace("\n", ". "))

    def _select_candidate(self, entry: SweepEntry) -> Options:
        """The options of the candidate with the highest score on the tuning seed."""
        if not entry.is_tuned:
            return next(iter(entry.candidates.values()))
        log.info("  tuning over %d candidates", len(entry.candidates))
        scores = {}
        for label, options in entry.candidates.items():
            run = _simulate_run(_resolve_with_seed_offset(options, TUNING_SEED_OFFSET))
            scores[label] = _compute_tuning_score(run, self.result.metric)
        best_label = max(scores, key=scores.__getitem__)
        self.result.tuned[entry.panel, entry.label] = best_label
        return entry.candidates[best_label]


def _resolve_with_seed_offset(options: Options, seed_offset: int) -> RunSpec:
    spec = resolve_run_spec(options)
    if not seed_offset:
        return spec
    return resolve_run_spec(options | {"seed": spec.config.seed + seed_offset})


def _prefix_errors_with_entry(entry: SweepEntry) -> AbstractContextManager[None]:
    return prefix_errors(f"In '{entry.panel}', curve '{entry.label}'")


def _simulate_run(spec: RunSpec) -> RunRecord:
    try:
        result = run_simulation(spec)
    except InputError as error:
        # The data split and a random graph depend on the seed, so one seed can be invalid.
        summary = build_summary(spec.config, spec.topology)
        summary = summary.as_failed(FailureKind.INVALID_INPUT, str(error))
        return RunRecord(summary.to_stored(), [], spec.problem.metric_specs)
    run = RunRecord(result.summary, result.metrics, spec.problem.metric_specs)
    if run.parsed_summary.stopped:
        raise KeyboardInterrupt
    return run


def _compute_tuning_score(run: RunRecord, metric_name: str | None) -> float:
    """Higher is better. The mean over all evaluations rewards both speed and the final value."""
    if run.failed:
        return -math.inf
    metric = metrics.select_metric(run.metrics, metric_name, run.metric_specs)
    values = [metrics.get_float(record, metric.name) for record in run.metrics[1:]]
    if metric.scale is MetricScale.LOGARITHMIC:
        values = [math.log(max(value, 1e-300)) for value in values]
    score = metrics.get_direction_sign(metric) * fmean(values)
    return -math.inf if math.isnan(score) else score


def _format_directory_name(index: int, label: str) -> str:
    return f"{index:02}-{'-'.join(re.findall(r'[a-z0-9.]+', label.lower()))}"[:60].rstrip("-.")
