"""Builds a run's summary and its metrics records from the training state."""

from collections.abc import Sequence
from typing import Any

from flower_dsgdam.algorithms.configuration import flatten_hyperparameters
from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.config.options import RunConfig
from flower_dsgdam.errors import InputError, format_list
from flower_dsgdam.storage.metrics_log import RESERVED_KEYS, DiagnosticsSchema, MetricsRecord
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.summary import RunStatus, RunSummary
from flower_dsgdam.topology import Topology
from flower_dsgdam.training.divergence import Norms
from flower_dsgdam.training.evaluation import ExportedModel, Metrics
from flower_dsgdam.training.global_state import GlobalState
from flower_dsgdam.training.run_spec import RunSpec


def build_summary(
    config: RunConfig,
    topology: Topology,
    state: GlobalState | None = None,
    warnings: Sequence[str] = (),
) -> RunSummary:
    """The summary of a run that ends in `state`, or before its first step, without metrics."""
    state = state or GlobalState()
    is_stopped, unrepresented = state.step < config.steps, state.get_unrepresented_workers()
    reason = None
    if is_stopped:
        reason = f"The run was stopped at step {state.step}; resume it to continue."
    elif unrepresented:
        reason = f"The model does not cover the data of {format_list(unrepresented, max_count=10)}."
    return RunSummary(
        format_version=1,
        status=RunStatus.PARTIAL if reason else RunStatus.COMPLETE,
        reason=reason,
        stopped=is_stopped,
        algorithm=config.algorithm,
        problem=config.problem,
        step_count=state.step,
        worker_count=len(topology.names),
        unrepresented_workers=unrepresented,
        rejoin_steps=state.membership.rejoin_steps,
        regroup_count=max(state.membership.regroup_count, 0),
        train_seconds=state.totals.train_seconds,
        gradient_count=state.totals.gradient_count,
        exchange_count=state.totals.exchange_count,
        bytes_sent=state.totals.bytes_sent,
        warnings=list(dict.fromkeys([*warnings, *state.warnings])),
    )


def make_final_result(
    spec: RunSpec,
    state: GlobalState,
    warnings: Sequence[str],
    method: Method[Any],
    metrics: Metrics,
    exported: ExportedModel,
) -> RunResult:
    summary = build_summary(spec.config, spec.topology, state, warnings)
    hyperparameters = flatten_hyperparameters(method)
    return RunResult(summary.replace(metrics=metrics, hyperparameters=hyperparameters), *exported)


def build_metrics_record(
    state: GlobalState, worker_count: int, norms: Norms, metrics: Metrics
) -> MetricsRecord:
    if conflicts := sorted(metrics.keys() & RESERVED_KEYS):
        raise InputError(f"The run itself reports '{conflicts[0]}'; give your metric another name.")
    diagnostics = DiagnosticsSchema(
        gradient_norm=norms.gradient_norm,
        consensus_error=norms.consensus_error,
        worker_count=worker_count,
        gradient_count=state.totals.gradient_count,
        exchange_count=state.totals.exchange_count,
        bytes_sent=state.totals.bytes_sent,
        train_seconds=state.totals.train_seconds,
    )
    return {"step": state.step} | metrics | diagnostics.to_stored()
