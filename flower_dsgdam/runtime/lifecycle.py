"""The lifecycle of a run directory, which the simulator, launcher, peer and Flower server share.

with open_run(path, check) as run:  # Locks the directory, then checks its contents.
    ...  # Validate all input. An error here leaves no file behind.
    run.write_config(fingerprint, topology, metric_specs)
    ...  # Train.
    run.write_result(result)
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flower_dsgdam.config.fingerprint import Fingerprint
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.storage.checkpoints import CheckpointManager
from flower_dsgdam.storage.metrics_log import MetricsLog
from flower_dsgdam.storage.run_directory import CHECKPOINTS_DIRECTORY, RunDirectory, RunResult
from flower_dsgdam.topology import Topology


class ActiveRun:
    """A locked and checked run directory. If `directory` is None, nothing is written."""

    def __init__(self, directory: RunDirectory | None) -> None:
        self.directory = directory
        self.metrics_log = directory.open_metrics_log() if directory else MetricsLog()

    def create_checkpoint_manager(self, interval: float) -> CheckpointManager | None:
        """Restores nothing. A runtime that was asked to resume calls its `load_latest`."""
        if self.directory is None:
            return None
        return CheckpointManager(self.directory.path / CHECKPOINTS_DIRECTORY, interval)

    def write_config(
        self, fingerprint: Fingerprint, topology: Topology, metric_specs: Sequence[MetricSpec]
    ) -> None:
        if self.directory:
            self.directory.write_config(fingerprint, topology, metric_specs)

    def write_result(self, result: RunResult) -> None:
        if self.directory:
            self.directory.write_result(result)


@contextmanager
def open_run(
    path: str | Path | None, check: Callable[[RunDirectory], None], *, with_report: bool = True
) -> Iterator[ActiveRun]:
    """Hold the lock on `path` for the block. `check` raises if its contents forbid this run."""
    if path is None:
        yield ActiveRun(None)
        return
    directory = RunDirectory(path)
    with directory.lock():
        check(directory)
        yield ActiveRun(directory)
        if with_report:
            write_report(directory.path)


def accept_contents(directory: RunDirectory) -> None:
    """The `check` of a launched peer, whose launcher has checked the parent directory."""


def write_report(directory: Path) -> None:
    from flower_dsgdam.report import run  # A peer must not import matplotlib.

    run.write_report(directory)
