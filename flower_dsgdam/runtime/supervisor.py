"""Starts, monitors and stops the peer processes of `launch`."""

import logging
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from time import monotonic, sleep

from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.worker_process import (
    HEARTBEAT_INTERVAL,
    Evaluation,
    Heartbeat,
    PeerFailed,
    WorkerError,
    WorkerMessage,
    get_forkserver_context,
    run_worker,
)
from flower_dsgdam.signals import block_sigint
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import RunSpec

log = logging.getLogger(__name__)

MIN_KILL_TIMEOUT = 5.0


@dataclass
class _Worker:
    name: str
    process: BaseProcess
    last_message_time: float
    has_exited: bool = False


class ProcessSupervisor:
    def __init__(
        self, spec: RunSpec, directories: Mapping[str, RunDirectory], callbacks: Sequence[Callback]
    ) -> None:
        """Each of `directories`, by peer name, must hold that peer's bundle."""
        self.stop_requested = False
        self.errors: list[str] = []
        """A message for each process that exited with an exception."""
        self._spec, self._directories = spec, directories
        self._relay = _ProgressRelay(callbacks)
        self._workers: dict[Connection, _Worker] = {}
        self._logged_messages: set[str] = set()
        self._run_ended = False
        self._kill_timeout = max(spec.config.peer_timeout, MIN_KILL_TIMEOUT)

    def start(self) -> None:
        context = get_forkserver_context()
        thread_count = max(1, _count_available_cpus() // len(self._directories))
        resource_tracker.ensure_running()  # Starting it later would unblock SIGINT.
        for name, directory in self._directories.items():
            connection, worker_connection = context.Pipe()
            arguments = (self._spec, directory.path, thread_count, worker_connection)
            process = context.Process(target=run_worker, args=arguments, name=name)
            with block_sigint():
                process.start()
            worker_connection.close()
            self._workers[connection] = _Worker(name, process, monotonic())
            if self.stop_requested:
                self.stop()
                return

    def stop(self) -> None:
        """Send SIGTERM to every peer, so that each writes a checkpoint and exits."""
        self.stop_requested = True
        for worker in self._workers.values():
            worker.process.terminate()
        for pid in self._get_restarted_pids():
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def monitor(self) -> None:
        """Handle the peers' messages until all have exited."""
        while running := {
            connection: worker
            for connection, worker in self._workers.items()
            if not worker.has_exited
        }:
            for connection in wait(list(running), timeout=1):
                assert isinstance(connection, Connection)
                try:
                    self._handle_message(running[connection], connection.recv())
                except (EOFError, OSError):
                    self._handle_exit(running[connection])
            for worker in running.values():
                if self._is_timed_out(worker.last_message_time):
                    worker.process.kill()
        start_time = monotonic()
        while self._get_restarted_pids() and not self._is_timed_out(start_time):
            start_time = start_time if self._is_ending else monotonic()
            sleep(HEARTBEAT_INTERVAL)

    def shutdown(self) -> None:
        """Kill the processes that are still running."""
        for connection, worker in self._workers.items():
            worker.process.kill()
            worker.process.join()
            connection.close()

    @property
    def _is_ending(self) -> bool:
        return self._run_ended or self.stop_requested

    def _is_timed_out(self, start_time: float) -> bool:
        """A suspended peer can continue and rejoin, so there is no timeout during the run."""
        return self._is_ending and monotonic() - start_time > self._kill_timeout

    def _get_restarted_pids(self) -> list[int]:
        """The peers that a user has restarted with `dsgdam peer`."""
        exited = [worker.name for worker in self._workers.values() if worker.has_exited]
        return [pid for name in exited if (pid := self._directories[name].get_lock_owner_pid())]

    def _handle_message(self, worker: _Worker, message: WorkerMessage) -> None:
        worker.last_message_time = monotonic()
        match message:
            case Heartbeat(step):
                self._relay.relay_step(worker.name, step)
            case Evaluation(record):
                self._relay.relay_record(worker.name, record)
            case WorkerError(text, is_input_error=True):
                raise InputError(text)
            case WorkerError(text):
                self.errors.append(f"{worker.name} failed: {text}")
                log.error("%s", self.errors[-1])
            case logging.LogRecord() if message.getMessage() not in self._logged_messages:
                self._logged_messages.add(message.getMessage())
                log.warning("%s", message.getMessage())

    def _handle_exit(self, worker: _Worker) -> None:
        worker.process.join(self._kill_timeout)
        worker.has_exited = True
        summary = self._directories[worker.name].read_summary()
        self._run_ended |= summary is not None and not summary.stopped
        if summary is None and not self.stop_requested:
            for connection in self._workers:
                with suppress(OSError):
                    connection.send(PeerFailed(worker.name))


class _ProgressRelay:
    """Calls the callbacks once for each event, although every peer reports it."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._reporting_peer: str | None = None
        self._last_step, self._last_worker_count = -1, 0

    def relay_step(self, name: str, step: int) -> None:
        if self._reporting_peer in (None, name):
            for callback in self._callbacks:
                callback.on_step_end(step)

    def relay_record(self, name: str, record: MetricsRecord) -> None:
        # A peer that is disconnected from the majority has different records, so it is ignored.
        is_new = (
            record["step"] > self._last_step and 2 * record["workers"] >= self._last_worker_count
        )
        if is_new or self._reporting_peer in (None, name):
            self._reporting_peer = name
            self._last_step, self._last_worker_count = record["step"], record["workers"]
            for callback in self._callbacks:
                callback.on_evaluation(record)


def _count_available_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS does not have it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
