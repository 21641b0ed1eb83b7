"""One worker as a gRPC peer. The launcher, `dsgdam peer` and a Flower client all run this class."""

import threading
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any, Self

from flower_dsgdam.data import LocalDataset
from flower_dsgdam.distributed.backends.grpc.backend import GrpcBackend, PeerEndpoint, Timeouts
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.peer_status import PeerState
from flower_dsgdam.storage.checkpoints import CheckpointManager
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import RunSpec
from flower_dsgdam.training.trainer import Trainer

STOP_DELAY = 0.5
"""Peers whose stop requests arrive within this many seconds of each other stop at the same step."""


class Peer:
    """Starts listening on construction. As a context manager, it shuts down on exit."""

    def __init__(
        self,
        spec: RunSpec,
        dataset: LocalDataset,
        endpoint: PeerEndpoint,
        run_id: str,
        callbacks: Sequence[Callback] = (),
        checkpoints: CheckpointManager | None = None,
        initial_state: TensorFile | None = None,
    ) -> None:
        validate_peer_config(spec)
        self._finished = self._stop_requested = False
        self._progress = _ProgressTracker()
        timeouts = Timeouts(spec.config.peer_timeout, spec.config.start_timeout)
        handshake_config = spec.get_handshake_config(run_id)
        self._backend = GrpcBackend(endpoint, spec.topology, handshake_config, timeouts)
        try:
            callbacks = [self._progress, *callbacks]
            self.trainer = Trainer(
                spec, dataset, self._backend, callbacks, checkpoints, initial_state
            )
        except BaseException:
            self._backend.shutdown(finished=False)
            raise
        self._backend.status_provider = self.get_status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._backend.shutdown(self._finished)

    def run(self, target_step: int | None = None) -> RunResult:
        result = self.trainer.run(target_step)
        self._finished = result.model is not None and self.trainer.reached_target_step
        return result

    def stop(self) -> None:
        """Request a checkpoint and an exit. Safe in a signal handler or another thread."""
        self._stop_requested = True
        self._backend.cancel_rendezvous()
        timer = threading.Timer(STOP_DELAY, self.trainer.stop_requested.set)
        timer.daemon = True
        timer.start()

    @property
    def can_retry(self) -> bool:
        """Whether a restart could avoid a failure: the peer was stopped, or reached no group."""
        return self._stop_requested or not self._backend.rendezvous_complete

    def mark_failed(self, names: Iterable[str]) -> None:
        """Stop waiting for these peers to connect. Safe to call from another thread."""
        self._backend.mark_failed(names)

    def get_link_statuses(self) -> dict[str, LinkState]:
        return self._backend.get_link_statuses()

    def get_status(self) -> dict[str, Any]:
        """This peer's entry in `dsgdam status --json`, without the keys that the backend adds."""
        step, is_training = self.trainer.step, self.trainer.global_state is not None
        return {
            "state": PeerState.TRAINING if is_training else PeerState.WAITING,
            "step": step,
            "steps": self.trainer.spec.config.steps,
            "steps_per_second": self._progress.compute_throughput(step) if is_training else None,
            "metrics": self._progress.last_record,
        }


class _ProgressTracker(Callback):
    def __init__(self) -> None:
        self.last_record: MetricsRecord = {}
        self._samples = [(0, monotonic())]
        """The last two (step, time) pairs, which are at least a second apart."""

    def on_step_end(self, step: int) -> None:
        if (now := monotonic()) > self._samples[-1][1] + 1:
            self._samples = [self._samples[-1], (step, now)]

    def on_evaluation(self, record: MetricsRecord) -> None:
        self.last_record = record

    def compute_throughput(self, step: int) -> float | None:
        """In steps per second. None until there are two samples."""
        (start_step, start_time), *later_samples = self._samples
        return max(step - start_step, 0) / (monotonic() - start_time) if later_samples else None


def validate_peer_config(spec: RunSpec) -> None:
    if spec.config.faults:
        raise InputError("Only the simulator injects faults; remove 'faults' to run real peers.")
