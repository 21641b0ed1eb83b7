"""`launch` leaves no process running after a stop, a kill, an error or completion."""

import json
import os
import resource
import signal
import stat
import subprocess

import psutil
import pytest

from flower_dsgdam.runtime.bundle import KEY_FILE
from tests.faults.launching import Launch
from tests.support.cli import CLI_COMMAND
from tests.support.peers import run_peers
from tests.support.polling import TIMEOUT, wait_until
from tests.support.weights import is_bitwise_equal

OPTIONS = {"workers": 3, "steps": 200, "eval_every": 50}


def assert_no_processes(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(has_exited, processes)), "the exit of all processes")


def test_stopped_launch_leaks_no_key_and_resume_is_bitwise_identical(tmp_path, throttle):
    out, options = tmp_path / "run", OPTIONS | {"compress": "int4", "local_steps": 2}
    with Launch(out, **options, **throttle.enable_from_step(50)) as launch:
        launch.wait_for_step(50)
        keys = [launch.get_peer_directory(peer).path / KEY_FILE for peer in range(3)]
        assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
        secrets = [key.read_bytes().splitlines()[1] for key in keys]
        processes = launch.list_peers()
        launch.process.terminate()
        exit_code, summary = launch.wait_for_exit()
    assert (exit_code, summary["status"], summary["stopped"]) == (3, "partial", True)
    assert_no_processes(processes)
    file_contents = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(secret in file_contents for secret in secrets)

    throttle.release()
    with Launch(out, "--resume", steps=300) as launch:
        exit_code, summary = launch.wait_for_exit()
    assert (exit_code, summary["regroups"]) == (0, 0)
    uninterrupted = run_peers(**options | {"steps": 300})[0]
    assert is_bitwise_equal(launch.get_weights(), uninterrupted.weights)


def test_launch_resumes_after_all_processes_are_killed(tmp_path, throttle):
    out = tmp_path / "run"
    with Launch(out, **OPTIONS, **throttle.enable_from_step(100), checkpoint_every=0) as launch:
        directories = [launch.get_peer_directory(peer).path for peer in range(3)]
        wait_until(
            lambda: all(
                list(directory.glob("checkpoints/0*-step-100.*")) for directory in directories
            )
        )
        processes = launch.list_peers()
    assert_no_processes(processes)

    throttle.release()
    with Launch(out, "--resume") as launch:
        exit_code, summary = launch.wait_for_exit()
        assert "step 0/" not in launch.get_log()
    assert (exit_code, summary["status"]) == (0, "complete")
    assert launch.get_evaluated_steps() == [0, 50, 100, 150, 200]
    assert is_bitwise_equal(launch.get_weights(), run_peers(**OPTIONS)[0].weights)


def test_peers_checkpoint_and_exit_when_launcher_is_killed(tmp_path, throttle):
    with Launch(tmp_path / "run", **OPTIONS, **throttle.enable_from_step(50)) as launch:
        launch.wait_for_step(50)
        processes = launch.list_peers()
        launch.process.kill()
        assert_no_processes(processes)
    assert all(launch.get_peer_directory(peer).read_summary().stopped for peer in range(3))


def test_input_error_in_one_peer_terminates_all_peers(tmp_path, throttle):
    out = tmp_path / "run"
    options = throttle.enable_from_step(50) | {"algorithm": "tests.faults.launching:FailsOnStep"}
    with Launch(out, **OPTIONS, **options) as launch:
        launch.wait_for_step(50)
        processes = launch.list_peers()
        throttle.release()
        assert launch.wait_for_exit()[0] == 2
        assert launch.get_log().splitlines()[-1] == "Error: Injected error."
        assert_no_processes(processes)
    assert not list(out.rglob(KEY_FILE))


def test_peer_write_failure_is_reported_in_summary(tmp_path, throttle):
    with Launch(
        tmp_path / "run", **OPTIONS, **throttle.enable_from_step(50), checkpoint_every=0
    ) as launch:
        launch.wait_for_step(50)
        peer_process = psutil.Process(launch.get_peer_directory(1).get_lock_owner_pid())
        peer_process.rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        throttle.release()
        exit_code, summary = launch.wait_for_exit()
    assert (exit_code, summary["lost_peers"]) == (3, ["worker-1"])
    assert summary["remarks"][-1].startswith("worker-1 failed: Cannot write")


def test_peer_killed_before_rendezvous_is_not_awaited(tmp_path):
    options = OPTIONS | {"start_timeout": 1e6, "problem": "tests.faults.launching:FailsOnLoad"}
    with Launch(tmp_path / "run", **options) as launch:
        exit_code, summary = launch.wait_for_exit()
    assert (exit_code, summary["lost_peers"]) == (3, ["worker-1"])


def test_sigint_during_startup_leaves_no_process_and_no_traceback(tmp_path):
    out = tmp_path / "run"
    command = [*CLI_COMMAND, "launch", "--out", out, "--workers=2", "--steps=1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as launcher:
        try:
            # The children are the resource tracker and the fork server, which is importing torch.
            wait_until(lambda: len(psutil.Process(launcher.pid).children()) == 2)
            processes = psutil.Process(launcher.pid).children()
            os.killpg(launcher.pid, signal.SIGINT)
            # The pipe reaches EOF only after every process that inherited it has exited.
            stderr = launcher.communicate(timeout=TIMEOUT)[1].decode()
        finally:
            launcher.kill()
    assert_no_processes(processes)
    assert "Traceback" not in stderr
    assert json.loads((out / "summary.json").read_text())["status"] != "complete"
    assert "was stopped" in stderr


@pytest.mark.parametrize("restarted", [False, True])
def test_launch_terminates_suspended_or_restarted_peer(tmp_path, throttle, restarted):
    """A suspended peer is killed at the end, and a manually restarted one is stopped."""
    with Launch(
        tmp_path / "run", **OPTIONS, **throttle.enable_from_step(50), peer_timeout=3
    ) as launch:
        launch.wait_for_step(50)
        processes = launch.list_peers()
        if restarted:
            launch.send_signal(signal.SIGKILL, 2)
            processes.append(psutil.Process(launch.restart(2).pid))
            launch.wait_for_log("Regrouped")
            wait_until(lambda: launch.get_peer_directory(2).get_lock_owner_pid())
            launch.process.terminate()
        else:
            launch.send_signal(signal.SIGSTOP, 2)
            throttle.release()
        exit_code, summary = launch.wait_for_exit()
        assert_no_processes(processes)
    assert (exit_code, summary["stopped"]) == (3, restarted)
    assert restarted or summary["lost_peers"] == ["worker-2"]
