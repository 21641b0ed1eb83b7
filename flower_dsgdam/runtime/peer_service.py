"""`dsgdam peer`: trains a bundle's remaining steps, and with `stay`, then serves its status."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flower_dsgdam.distributed.backends.grpc.backend import ConfigMismatchError
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.report.progress import ProgressCallback
from flower_dsgdam.runtime import status_server
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.runtime.lifecycle import accept_contents, open_run
from flower_dsgdam.runtime.peer_runner import load_bundle_spec, open_peer
from flower_dsgdam.runtime.run_identity import prepare_run_directory
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.storage.summary import RunStatus, RunSummary

log = logging.getLogger(__name__)

INVALID_INPUT_REASON = "its data or options are invalid; see its log"
"""Other hosts read the status, so it omits the error's own text, which can quote the data."""


class PeerOutcome(NamedTuple):
    summary: RunSummary
    metric_specs: Sequence[MetricSpec]
    run_directory: Path
    is_terminal: bool
    """Whether a restart would change nothing: the run finished, or would fail again."""


def run_bundle(bundle_directory: Path, run_directory: Path | None, stay: bool) -> PeerOutcome:
    """With `stay`, it returns before a stop signal only if a restart could succeed."""
    bundle = Bundle.read(bundle_directory)
    try:
        outcome = _train(bundle, bundle_directory, run_directory)
    except InputError as error:
        if not stay:
            raise
        if isinstance(error, ConfigMismatchError):
            # The neighbors may get their updated bundles soon, so exit to be restarted.
            raise RunError(str(error)) from error
        log.error("%s", error)
        status = {"state": RunStatus.FAILED, "reason": INVALID_INPUT_REASON}
        status_server.serve_until_signal(bundle, status)
        raise
    if stay and outcome.is_terminal:
        if outcome.summary.failed:
            log.error("%s", outcome.summary.reason)
        status_server.serve_until_signal(bundle, status_server.summary_to_status(outcome.summary))
    return outcome


def _train(bundle: Bundle, bundle_directory: Path, run_directory: Path | None) -> PeerOutcome:
    spec = load_bundle_spec(bundle, bundle_directory)
    # A peer of `launch` runs in its bundle's directory, where the launcher collects its result.
    is_launched = spec.config.out and not run_directory
    directory = RunDirectory(
        run_directory or (bundle_directory if is_launched else bundle_directory / "run")
    )
    prepare = partial(prepare_run_directory, spec, bundle, bundle_directory)
    steps, metric_specs = spec.config.steps, spec.problem.metric_specs

    with open_run(
        directory.path, accept_contents if is_launched else prepare, with_report=False
    ) as run:
        if (summary := directory.read_summary()) and _is_finished(summary, steps):
            return PeerOutcome(summary, metric_specs, directory.path, is_terminal=True)
        with (
            ProgressCallback(steps, metric_specs) as progress,
            open_peer(spec, bundle, run, [progress]) as peer,
        ):
            result = peer.run()
            run.write_result(result)
    is_permanent_failure = result.summary.failed and not peer.can_retry
    is_terminal = is_permanent_failure or _is_finished(result.summary, steps)
    return PeerOutcome(result.summary, metric_specs, directory.path, is_terminal)


def _is_finished(summary: RunSummary, steps: int) -> bool:
    return not summary.failed and summary.step_count >= steps
