"""A directory of the latest checkpoints, which a background thread writes during training."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic

from flower_dsgdam.storage.tensor_file import CorruptFileError, TensorFile

log = logging.getLogger(__name__)

MAX_TO_KEEP = 2
MAX_WRITE_TIME_FRACTION = 0.05
"""The interval is extended so that writing takes at most this fraction of the wall time."""
MAX_ASYNC_BYTES = 1 << 27
"""A larger checkpoint is written synchronously, because a copy of it may not fit in memory."""


class CheckpointManager:
    def __init__(self, directory: Path, interval: float) -> None:
        self._directory, self._interval = directory, interval
        self._executor = ThreadPoolExecutor(1, "checkpoints")
        self._pending_write: Future[None] | None = None
        self._next_save_time = self._throttle_end_time = 0.0

    @property
    def is_throttled(self) -> bool:
        """Whether a synchronous write is too recent for another one.

        Such a write blocks all peers, so no peer may write while any one is throttled.
        """
        return monotonic() < self._throttle_end_time

    def load_latest(self) -> TensorFile | None:
        """The latest checkpoint that is not corrupt."""
        paths = self._list_checkpoints()
        for path in reversed(paths):
            try:
                return TensorFile.read(path, "checkpoint")
            except CorruptFileError:
                fallback = "step 0" if path == paths[0] else "the previous one"
                log.warning("The checkpoint %s is corrupt; falling back to %s.", path, fallback)
                with suppress(OSError):  # Renamed, it does not count toward MAX_TO_KEEP.
                    path.replace(self._directory / "damaged")
        return None

    def maybe_save(self, get_checkpoint: Callable[[], TensorFile]) -> None:
        """Start a write if one is due. Raises the error of the previous write, if it failed."""
        is_writing = self._pending_write is not None and not self._pending_write.done()
        if monotonic() < self._next_save_time or is_writing:
            return
        self.wait_for_write()
        start_time, checkpoint = monotonic(), get_checkpoint()
        if sum(tensor.nbytes for tensor in checkpoint.tensors.values()) > MAX_ASYNC_BYTES:
            self._write(checkpoint)
            self._throttle_end_time = start_time + self._compute_min_interval(start_time)
        else:
            self._pending_write = self._executor.submit(self._write, checkpoint.copy())

    def save(self, get_checkpoint: Callable[[], TensorFile]) -> None:
        self.wait_for_write()
        self._write(get_checkpoint())

    def wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def _write(self, checkpoint: TensorFile) -> None:
        start_time, paths = monotonic(), self._list_checkpoints()
        # The step alone would not order the files, because a rollback decreases it.
        index = int(paths[-1].name.partition("-")[0]) + 1 if paths else 0
        name = f"{index:08}-step-{checkpoint.metadata['standing']['step']}.safetensors"
        _remove_files(self._directory.glob(".*"))  # Temporary files that a crash left behind.
        checkpoint.write(self._directory / name, "checkpoint")
        _remove_files(self._list_checkpoints()[:-MAX_TO_KEEP])
        interval = max(self._interval, self._compute_min_interval(start_time))
        self._next_save_time = start_time + interval

    def _compute_min_interval(self, write_start_time: float) -> float:
        return (monotonic() - write_start_time) / MAX_WRITE_TIME_FRACTION if self._interval else 0

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self._directory.glob("[0-9]" * 8 + "-step-*.safetensors"))


def _remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
