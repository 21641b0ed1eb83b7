"""Runs each worker as a peer process on this host, and collects the result."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from flower_dsgdam.config.stored_options import format_markers
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, make_authority, make_identity
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.address import find_free_addresses
from flower_dsgdam.runtime.bundle import KEY_FILE, Bundle, PeerFile
from flower_dsgdam.runtime.lifecycle import open_run
from flower_dsgdam.runtime.peer import validate_peer_config
from flower_dsgdam.runtime.resume import check_output_directory, load_run_spec
from flower_dsgdam.runtime.simulator import Result, build_simulation_trainer
from flower_dsgdam.runtime.supervisor import ProcessSupervisor
from flower_dsgdam.signals import handle_stop_signals
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.run_directory import PEERS_DIRECTORY, RunDirectory, RunResult
from flower_dsgdam.storage.summary import (
    SUMMARY_FILE,
    FailureKind,
    merge_warnings,
    select_best_result,
)
from flower_dsgdam.training.callbacks import Callback, MetricsLogCallback
from flower_dsgdam.training.result import build_summary
from flower_dsgdam.training.run_spec import RunSpec

MAX_PEERS = 128
START_TIMEOUT = 60.0
"""The default `start_timeout` here, where all processes start together."""


def launch(experiment: str | Path | None = None, /, **options: Any) -> Result:
    """Train as `simulate` does, with a process for each worker, over gRPC with mutual TLS.

    As with all of `multiprocessing`, a script must call it under `if __name__ == "__main__":`.
    """
    return run_launch(load_run_spec(experiment, options))


def run_launch(spec: RunSpec, callbacks: Sequence[Callback] = ()) -> Result:
    validate_peer_config(spec)
    names = spec.topology.names
    if len(names) > MAX_PEERS:
        raise InputError(
            f"workers must be <= {MAX_PEERS} for launch, got {len(names)}; use simulate."
        )

    with ExitStack() as stack:
        path = spec.config.out or stack.enter_context(TemporaryDirectory())
        check = partial(check_output_directory, spec, "launch")
        run = stack.enter_context(open_run(path, check, with_report=bool(spec.config.out)))
        build_simulation_trainer(spec).validate_input()
        torch.cuda.empty_cache()  # The peers need that memory.
        run.write_config(spec.compute_fingerprint(), spec.topology, spec.problem.metric_specs)

        directories = {name: RunDirectory(Path(path, PEERS_DIRECTORY, name)) for name in names}
        peer_spec = _apply_default_start_timeout(spec)
        callbacks = [MetricsLogCallback(run.metrics_log), *callbacks]
        supervisor = ProcessSupervisor(peer_spec, directories, callbacks)
        stack.callback(_delete_keys, directories)
        stack.callback(supervisor.shutdown)
        stack.enter_context(handle_stop_signals(supervisor.stop))
        _write_bundles(peer_spec, directories)
        supervisor.start()
        supervisor.monitor()

        result, records = _collect_result(directories) or (
            _make_failed_result(spec, supervisor),
            [],
        )
        for record in records:
            run.metrics_log.append(record)
        run.write_result(result)
    return Result.from_run_result(result, run.metrics_log.records)


def _apply_default_start_timeout(spec: RunSpec) -> RunSpec:
    if "start_timeout" in spec.config.model_fields_set:
        return spec
    return replace(spec, config=spec.config.model_copy(update={"start_timeout": START_TIMEOUT}))


def _write_bundles(spec: RunSpec, directories: Mapping[str, RunDirectory]) -> None:
    topology, run_id = spec.topology, secrets.token_hex(8)
    authority = make_authority(f"launch-{run_id}")
    addresses = dict(zip(directories, find_free_addresses(len(directories)), strict=True))
    options = spec.config.to_options() | format_markers(spec.objects)
    for name, directory in directories.items():
        peer_file = PeerFile(
            run_id=run_id,
            name=name,
            bind_address=addresses[name],
            data_is_local=False,
            addresses={neighbor: addresses[neighbor] for neighbor in topology.neighbors(name)},
            options=options | {"out": str(directory.path)},
        )
        credentials = Credentials(make_identity(name, authority), authority.certificate)
        Bundle(peer_file, topology, credentials).write(directory.path)
        (directory.path / SUMMARY_FILE).unlink(missing_ok=True)


def _delete_keys(directories: Mapping[str, RunDirectory]) -> None:
    for directory in directories.values():
        with suppress(OSError):
            (directory.path / KEY_FILE).unlink()


def _collect_result(
    directories: Mapping[str, RunDirectory],
) -> tuple[RunResult, list[MetricsRecord]] | None:
    """The best peer's result and records, with every peer's warnings. None if no peer has one."""
    summaries = {
        name: summary
        for name, directory in directories.items()
        if (summary := directory.read_summary())
    }
    if not summaries:
        return None
    best_directory = directories[select_best_result(summaries)]
    result = best_directory.read_result()
    assert result is not None
    other_failures = [
        f"{name} failed: {summary.reason}"
        for name, summary in summaries.items()
        if summary.failed and summary.reason != result.summary.reason
    ]
    summary = result.summary.replace(warnings=merge_warnings(summaries.values()) + other_failures)
    return replace(result, summary=summary), best_directory.open_metrics_log().records


def _make_failed_result(spec: RunSpec, supervisor: ProcessSupervisor) -> RunResult:
    if supervisor.stop_requested:
        reason = "The run was stopped before its first step."
    else:
        reason = next(iter(supervisor.errors), "Every peer was killed; resume the run.")
    return RunResult(build_summary(spec.config, spec.topology).as_failed(FailureKind.ERROR, reason))
