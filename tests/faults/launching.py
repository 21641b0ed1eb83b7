"""Runs `dsgdam launch` in a subprocess, and injects faults into its peers."""

import multiprocessing
import os
import signal
from contextlib import suppress

import psutil

from flower_dsgdam import InputError, Quadratic
from flower_dsgdam.storage.run_directory import RunDirectory
from tests.support.peer_processes import start_command
from tests.support.polling import TIMEOUT, wait_until
from tests.support.throttling import ThrottledMethod


class FailsOnStep(ThrottledMethod):
    """Raises an error in one peer, in the middle of the run."""

    def step(self, state, step, oracle, gossip):
        if step == 150 and multiprocessing.current_process().name == "worker-1":
            raise InputError("Injected error.")
        super().step(state, step, oracle, gossip)


class FailsOnLoad(Quadratic):
    """Kills one peer while it reads its data."""

    def data(self, worker, workers):
        if multiprocessing.current_process().name == "worker-1":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().data(worker, workers)


class Launch:
    def __init__(self, out, *arguments, **options):
        self.directory, self._log_path = RunDirectory(out), out.with_suffix(".log")
        self._log_path.write_text("")
        self.process = start_command(self._log_path, "launch", "--out", out, *arguments, **options)
        self._restarted_peers = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in (*self.list_peers(), self.process, *self._restarted_peers):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def get_peer_directory(self, peer):
        return RunDirectory(self.directory.path / "peers" / f"worker-{peer}")

    def get_log(self):
        return self._log_path.read_text()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.get_log(), f"{text!r} in the log")

    def wait_for_step(self, step):
        """Wait for the evaluation at `step`, or a later one."""
        wait_until(lambda: max(self.get_evaluated_steps(), default=-1) >= step, f"step {step}")

    def get_evaluated_steps(self):
        return [record["step"] for record in self.directory.open_metrics_log().records]

    def get_weights(self):
        return self.directory.read_result().model.tensors

    def send_signal(self, signal_number, peer):
        os.kill(int((self.get_peer_directory(peer).path / "pid").read_text()), signal_number)

    def restart(self, peer):
        directory = self.get_peer_directory(peer)
        wait_until(lambda: directory.get_lock_owner_pid() is None)
        self._restarted_peers.append(start_command(directory.path / "log", "peer", directory.path))
        return self._restarted_peers[-1]

    def list_peers(self):
        """The peer processes that are running."""
        processes = []
        for path in self.directory.path.glob("peers/*"):
            with suppress(psutil.NoSuchProcess):
                if pid := RunDirectory(path).get_lock_owner_pid():
                    processes.append(psutil.Process(pid))
        return processes

    def wait_for_exit(self):
        """Returns the exit code and the summary."""
        self.process.join(TIMEOUT)
        summary = self.directory.read_summary()
        return self.process.exitcode, summary and summary.to_stored()
