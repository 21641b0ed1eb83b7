"""The entry point of each process that the launcher starts, and the messages that it sends."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from pathlib import Path

import torch

from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.runtime.lifecycle import accept_contents, open_run
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.runtime.peer_runner import open_peer
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import RunSpec

log = logging.getLogger("flower_dsgdam")

HEARTBEAT_INTERVAL = 0.25
SLOW_IMPORTS = ("sklearn.datasets",)
LOG_FILE = "log"


@dataclass(frozen=True)
class Heartbeat:
    step: int


@dataclass(frozen=True)
class Evaluation:
    record: MetricsRecord


@dataclass(frozen=True)
class WorkerError:
    text: str
    is_input_error: bool = False


WorkerMessage = Heartbeat | Evaluation | WorkerError | logging.LogRecord


@dataclass(frozen=True)
class PeerFailed:
    """The only message from the launcher: no peer should wait for this one to start."""

    name: str


def get_forkserver_context() -> ForkServerContext:
    """Peers that are forked from one server process import torch once and share its memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *sys.modules.keys() & SLOW_IMPORTS])
    return context


class _SupervisorChannel(Callback):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._send_lock, self._step = connection, threading.Lock(), 0

    def put_nowait(self, message: WorkerMessage) -> None:
        """Send `message`. `QueueHandler` requires this name."""
        with self._send_lock, suppress(OSError):
            self._connection.send(message)

    def on_step_end(self, step: int) -> None:
        self._step = step

    def on_evaluation(self, record: MetricsRecord) -> None:
        self.put_nowait(Evaluation(record))

    def run_heartbeat_loop(self) -> None:
        """Send heartbeats until the launcher exits, then stop this process."""
        launcher = multiprocessing.parent_process()
        assert launcher is not None
        while launcher.is_alive():
            self.put_nowait(Heartbeat(self._step))
            launcher.join(HEARTBEAT_INTERVAL)
        os.kill(os.getpid(), signal.SIGTERM)

    def run_receive_loop(self, peer: Peer) -> None:
        with suppress(EOFError, OSError):
            while True:
                message: PeerFailed = self._connection.recv()
                peer.mark_failed([message.name])


def run_worker(spec: RunSpec, directory: Path, thread_count: int, connection: Connection) -> None:
    # Ctrl-C reaches the entire process group, and only the launcher handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(thread_count)
    with (directory / LOG_FILE).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    channel = _SupervisorChannel(connection)
    logging.basicConfig(format="%(asctime)s %(message)s", force=True)
    log.setLevel(logging.INFO)
    log.addHandler(handler := QueueHandler(channel))  # type: ignore[arg-type]
    threading.Thread(target=channel.run_heartbeat_loop, daemon=True).start()
    try:
        with (
            open_run(directory, accept_contents, with_report=False) as run,
            open_peer(spec, Bundle.read(directory), run, [channel]) as peer,
        ):
            threading.Thread(target=channel.run_receive_loop, args=(peer,), daemon=True).start()
            result = peer.run()
            run.write_result(result)
    except (InputError, RunError) as error:
        channel.put_nowait(WorkerError(str(error), isinstance(error, InputError)))
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error} (see {directory / LOG_FILE})."
        channel.put_nowait(WorkerError(text))
        raise
    log.removeHandler(handler)
    log.info("The run is %s. %s", result.summary.status, result.summary.reason or "")
