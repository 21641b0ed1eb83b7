"""Serves a peer's final status after its run, so that a service manager does not restart it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NoReturn

import grpc

from flower_dsgdam.distributed.backends.grpc.endpoints import start_server
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.signals import handle_stop_signals
from flower_dsgdam.storage.summary import RunStatus, RunSummary

log = logging.getLogger(__name__)

FINISHED_MESSAGE = "it has finished this run; increase steps on all devices to continue"
FAILED_MESSAGE = "it has failed; see its log, fix the cause and restart it"


@contextmanager
def serve_status(bundle: Bundle, status: dict[str, Any], rejection_message: str) -> Iterator[None]:
    """Answer status requests and health probes on the peer's port, and reject its neighbors."""

    def reject_stream(_: Iterator[bytes], context: grpc.ServicerContext) -> NoReturn:
        context.abort(grpc.StatusCode.UNAVAILABLE, rejection_message)

    reply = {"name": bundle.peer.name, "links": {}} | status
    server = start_server(
        bundle.peer.bind_address, bundle.credentials, reject_stream, lambda: reply
    )
    try:
        yield
    finally:
        server.stop(None).wait()


def summary_to_status(summary: RunSummary) -> dict[str, Any]:
    return {
        "state": summary.status,
        "step": summary.step_count,
        "steps": summary.step_count,
        "metrics": {name: value for name, value in summary.metrics.items() if value is not None},
        "reason": summary.reason,
    }


def serve_until_signal(bundle: Bundle, status: dict[str, Any]) -> None:
    """Serve `status` until SIGINT or SIGTERM."""
    message = FAILED_MESSAGE if status["state"] is RunStatus.FAILED else FINISHED_MESSAGE
    # Unlike `Event.set`, `SimpleQueue.put` is safe in a signal handler.
    stop_requests: SimpleQueue[None] = SimpleQueue()
    with (
        handle_stop_signals(lambda: stop_requests.put(None)),
        serve_status(bundle, status, message),
    ):
        log.info("The run is %s. Serving status requests until stopped.", status["state"])
        stop_requests.get()
