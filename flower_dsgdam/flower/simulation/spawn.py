"""Starts a background worker in a process or a thread, and stops it when the run ends.

The server signals the end of a run by removing the workers' socket files.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

POLL_INTERVAL = 0.5
"""Seconds between checks for the end of the run."""


def can_fork() -> bool:
    """gRPC is not fork-safe, and only a Ray actor is certain not to have run a peer itself."""
    ray = sys.modules.get("ray")
    is_actor = ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    return bool(is_actor) and sys.platform == "linux"


def start_thread(
    target: Callable[[], None], listener: socket.socket, cancel: Callable[[], None]
) -> None:
    """Run `target`, which owns `listener`. Call `cancel` if the run ends before it returns."""
    socket_path = Path(listener.getsockname())
    thread = threading.Thread(target=target, name="dsgdam-node", daemon=True)
    thread.start()

    def cancel_at_end_of_run() -> None:
        _wait_for_exit_or_end_of_run(thread, socket_path)
        if thread.is_alive():
            cancel()

    threading.Thread(target=cancel_at_end_of_run, daemon=True).start()


def start_process(
    target: Callable[[], None], listener: socket.socket, on_crash: Callable[[], None]
) -> None:
    """Run `target`, which owns `listener`, in a fork. Call `on_crash` if its exit code is not 0."""
    import_module("sklearn.datasets")  # Once here, rather than in every fork.
    arguments = (target, Path(listener.getsockname()))
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=arguments)
    with listener:
        process.start()

    def monitor_process() -> None:
        process.join()
        if process.exitcode:
            on_crash()

    threading.Thread(target=monitor_process, daemon=True).start()


def _run_child(target: Callable[[], None], socket_path: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)  # A fork does not inherit the actor's thread pool.
    threading.Thread(target=_exit_at_end_of_run, args=(socket_path,), daemon=True).start()
    target()


def _exit_at_end_of_run(socket_path: Path) -> None:
    actor = multiprocessing.parent_process()
    assert actor is not None
    _wait_for_exit_or_end_of_run(actor, socket_path)
    os._exit(0)


def _wait_for_exit_or_end_of_run(task: threading.Thread | BaseProcess, socket_path: Path) -> None:
    while task.is_alive() and socket_path.exists():
        task.join(POLL_INTERVAL)
