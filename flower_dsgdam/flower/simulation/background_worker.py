"""Runs a simulated node's training in a background worker, which outlives the `ClientApp` calls.

Flower's simulation runs only a few calls concurrently, so calls that blocked on their neighbors
would deadlock. A node's next call may also run in another process, so it reaches the worker through
a Unix socket in a private temporary directory.
"""

import logging
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.app import RecordDict

from flower_dsgdam.atomic_files import write_atomically
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.flower.compat import deserialize_records, serialize_records
from flower_dsgdam.flower.messages import ErrorReply, TrainRequest, parse_payload
from flower_dsgdam.flower.node.client_runner import ClientRunner, ServerChannel
from flower_dsgdam.flower.simulation.spawn import (
    POLL_INTERVAL,
    can_fork,
    start_process,
    start_thread,
)
from flower_dsgdam.storage.tensor_file import TensorFile

log = logging.getLogger(__name__)

WORKER_CRASHED_MESSAGE = (
    "Its worker process crashed; check that the machine has enough memory for num-supernodes."
)
SOCKET_MISSING_MESSAGE = (
    "The run has ended, or this node is on another machine; run the simulation on one machine."
)
"""Raised as an `InputError`, so that the calls still queued after a failure log no traceback."""


class _RunCancelled(BaseException):
    """The server has ended the run."""


@contextmanager
def create_socket_directory() -> Iterator[str]:
    """On exit, a rename removes all sockets atomically, which signals the end of the run."""
    with TemporaryDirectory(prefix="dsgdam-", ignore_cleanup_errors=True) as parent_directory:
        # Short names, because a socket's path is limited to about 100 bytes.
        (socket_directory := Path(parent_directory, "on")).mkdir()
        try:
            yield str(socket_directory)
        finally:
            socket_directory.rename(socket_directory.with_name("off"))


class BackgroundWorkerHandle:
    """Reaches a node's background worker from any process on this machine."""

    def __init__(self, socket_directory: Path, node_id: int) -> None:
        self._node_id, self._socket_path = node_id, socket_directory / f"{node_id:x}"
        self._error_path = socket_directory / "error"
        """Holds the `ErrorReply` of the first worker to fail, for all nodes."""

    def submit(self, content: RecordDict, runner: ClientRunner) -> None:
        """Forward a message without waiting for its reply. The first one starts `runner`."""
        if not self._socket_path.parent.exists():
            raise InputError(SOCKET_MISSING_MESSAGE)
        if not self._socket_path.exists():
            self._start_worker(content, runner)
            return
        with self._connect() as connection:
            connection.sendall(serialize_records(content))

    def collect(self) -> RecordDict:
        """Wait for this node's reply, or for the error of any node, whose call may be queued."""
        with suppress(ConnectionError, FileNotFoundError), self._connect() as connection:
            while not select.select([connection], [], [], POLL_INTERVAL)[0]:
                if self._error_path.exists() or not self._socket_path.exists():
                    break
            else:
                if data := _read_until_eof(connection):
                    return deserialize_records(data)
        with suppress(FileNotFoundError):
            return deserialize_records(self._error_path.read_bytes())
        if self._socket_path.exists():
            raise RunError(WORKER_CRASHED_MESSAGE)
        raise InputError(SOCKET_MISSING_MESSAGE)

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(self._socket_path))
        except OSError:
            connection.close()
            raise
        return connection

    def _start_worker(self, content: RecordDict, runner: ClientRunner) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._socket_path))
        listener.listen()
        target = partial(self._run_worker, listener, content, runner)
        request = parse_payload(content)
        # Threads share the GIL, and so one core. But CUDA is not fork-safe.
        if isinstance(request, TrainRequest) and request.options["device"] == "cpu" and can_fork():
            on_crash = partial(self._write_error_file, RunError(WORKER_CRASHED_MESSAGE))
            start_process(target, listener, on_crash)
        else:
            start_thread(target, listener, runner.cancel)

    def _run_worker(
        self, listener: socket.socket, content: RecordDict, runner: ClientRunner
    ) -> None:
        channel = _SocketChannel(listener, self._socket_path)
        with listener, suppress(_RunCancelled):
            try:
                channel.send(runner.run_rounds(content, channel))
            except Exception as error:
                if not isinstance(error, InputError):
                    log.exception("Node %d failed.", self._node_id)
                self._write_error_file(error)

    def _write_error_file(self, error: Exception) -> None:
        if self._socket_path.exists() and not self._error_path.exists():
            content = ErrorReply.from_exception(error, self._node_id).to_record_dict()
            write_atomically(self._error_path, serialize_records(content))


class _SocketChannel(ServerChannel):
    """The worker's endpoint. Connections alternate between `collect` and `submit`."""

    def __init__(self, listener: socket.socket, socket_path: Path) -> None:
        self._listener, self._socket_path = listener, socket_path
        listener.settimeout(POLL_INTERVAL)

    def send(self, reply: RecordDict) -> None:
        with self._accept() as connection, suppress(ConnectionError):
            connection.sendall(serialize_records(reply))

    def send_and_receive(self, reply: RecordDict) -> RecordDict:
        self.send(reply)
        with self._accept() as connection:
            return deserialize_records(_read_until_eof(connection))

    def end_round(self, reply: RecordDict, snapshot: TensorFile) -> RecordDict:
        return self.send_and_receive(reply)

    def _accept(self) -> socket.socket:
        while self._socket_path.exists():
            with suppress(TimeoutError):
                return self._listener.accept()[0]
        raise _RunCancelled


def _read_until_eof(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()
