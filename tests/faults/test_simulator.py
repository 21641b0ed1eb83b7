"""Fault injection and checkpoint recovery in the simulator."""

import gc
import resource
import signal
import weakref

import psutil
import pytest

from flower_dsgdam import InputError, simulate
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.storage.run_directory import RunDirectory
from flower_dsgdam.storage.tensor_file import FORMAT_VERSIONS, TensorFile
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peer_processes import start_command
from tests.support.polling import TIMEOUT, wait_until
from tests.support.weights import is_bitwise_equal

QUADRATIC_OPTIONS = {
    "problem": "quadratic",
    "skew": 1.0,
    "condition": 1.0,
    "batch_size": "full",
    "workers": 6,
}
OPTIONS = {"workers": 3, "eval_every": 100, "checkpoint_every": 0}


@pytest.fixture(autouse=True)
def disable_report(monkeypatch):
    monkeypatch.setattr("flower_dsgdam.runtime.lifecycle.write_report", lambda _: None)


def list_checkpoints(out):
    return sorted((out / "checkpoints").glob("0*"))


def make_fault(workers, at, until=None):
    return {"down": workers, "at": at, "until": until}


@pytest.mark.parametrize(
    "communication_options", [{}, {"compress": "int4"}, {"local_steps": 4}], ids=str
)
def test_transient_worker_fault_leaves_no_bias(communication_options):
    result = simulate(
        **QUADRATIC_OPTIONS,
        **communication_options,
        steps=500,
        eval_every=100,
        faults=[make_fault([2], 21, 203)],
    )
    assert (result.summary["status"], result.summary["regroups"]) == ("complete", 2)
    assert [record["workers"] for record in result.metrics] == [6, 5, 5, 6, 6, 6]
    assert result.summary["returned_peers"] == {"worker-2": 203}
    assert result.metrics[2]["distance"] > 0.1
    assert result.summary["distance"] < 0.002


@pytest.mark.parametrize(
    ("faults", "lost_peers"),
    [
        ([make_fault([0, 1], 10)], []),
        ([make_fault("worker-0,worker-1", 10, 20)], []),
        ([make_fault([0], 0)], ["worker-0"]),
        ([make_fault([0, 1], 10), make_fault([2, 3], 10)], ["worker-1", "worker-2"]),
        ([make_fault([3], 10, 59)], ["worker-3"]),
    ],
    ids=["link", "transient link", "worker from step 0", "network partition", "late rejoin"],
)
def test_summary_lists_lost_peers(faults, lost_peers):
    summary = simulate(**QUADRATIC_OPTIONS, steps=60, eval_every=60, faults=faults).summary
    assert summary["status"] == ("partial" if lost_peers else "complete")
    assert summary["lost_peers"] == lost_peers


def test_faults_are_read_from_experiment_file(tmp_path):
    (file := tmp_path / "run.toml").write_text('faults = [{ down = "worker-4", at = 5 }]')
    assert simulate(file, **QUADRATIC_OPTIONS, steps=10).summary["lost_peers"] == ["worker-4"]


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (make_fault([9], 5), "no worker '9'"),
        (make_fault([0, 3], 5), "faults.down must be an edge"),
        (make_fault([0], 5, 5), "faults.until must be > at"),
    ],
)
def test_invalid_fault_is_rejected(fault, expected_message):
    with pytest.raises(InputError, match=expected_message):
        simulate(**QUADRATIC_OPTIONS, faults=[fault])


def test_survivors_with_one_class_produce_model(tmp_path):
    (data := tmp_path / "rows").write_text(
        "".join(f"{index % 2} 1:{index % 2 + index / 99}\n" for index in range(99))
    )
    options = {"data": data, "workers": 3, "partition": "label", "steps": 60}
    summary = simulate(**options, faults=[make_fault([1], 20), make_fault([2], 20)]).summary
    assert (summary["status"], summary["lost_peers"]) == ("partial", ["worker-1", "worker-2"])
    assert summary["test_auc"] is not None


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_regroup_frees_previous_oracle_without_garbage_collection(model):
    trainer = build_simulation_trainer(
        resolve_run_spec(OPTIONS | {"model": model, "faults": [make_fault([1], 3)]})
    )
    trainer.run(target_step=2)
    oracle = weakref.ref(trainer.setup().executor.oracle)
    gc.disable()
    try:
        trainer.run(target_step=4)
        assert oracle() is None
    finally:
        gc.enable()


def test_run_fails_when_all_workers_are_down():
    summary = simulate(
        **QUADRATIC_OPTIONS | {"workers": 2}, faults=[make_fault([0], 3), make_fault([1], 5)]
    ).summary
    assert summary["status"] == "failed"
    assert "no worker at step 5" in summary["reason"]


@pytest.mark.parametrize("resume_step", [30, 47, 80])
@pytest.mark.parametrize(
    "communication_options", [{"compress": "int8"}, {"compress": "int4", "local_steps": 3}]
)
def test_resume_is_bitwise_identical_around_fault(tmp_path, communication_options, resume_step):
    options = OPTIONS | communication_options | {"faults": [make_fault([1], 30, 60)]}
    simulate(**options, steps=resume_step, out=tmp_path)
    resumed = simulate(out=tmp_path, resume=True, steps=120)
    uninterrupted = simulate(**options, steps=120)
    assert is_bitwise_equal(resumed.weights, uninterrupted.weights)
    for key in ("status", "regroups", "gradients", "bytes_sent"):
        assert resumed.summary[key] == uninterrupted.summary[key]


@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "empty", "both"])
def test_corrupt_checkpoint_falls_back_to_previous(tmp_path, caplog, corruption):
    simulate(**OPTIONS, steps=400, out=tmp_path)
    older, newer = list_checkpoints(tmp_path)
    data = newer.read_bytes()
    corrupt_data = {"truncated": data[:-9], "bit flip": data[:-1] + bytes([data[-1] ^ 1])}
    newer.write_bytes(corrupt_data.get(corruption, b""))
    if corruption == "both":
        older.write_bytes(b"")
    resumed = simulate(out=tmp_path, resume=True, steps=450)
    assert f"{newer} is corrupt; falling back to the previous one" in caplog.text
    assert ("falling back to step 0" in caplog.text) == (corruption == "both")
    assert is_bitwise_equal(resumed.weights, simulate(**OPTIONS, steps=450).weights)
    assert [record["step"] for record in resumed.metrics] == [0, 100, 200, 300, 400, 450]


def test_newer_checkpoint_format_is_rejected_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(FORMAT_VERSIONS, "checkpoint", 99)
        simulate(**OPTIONS, steps=10, out=tmp_path)
    with pytest.raises(InputError, match="newer flower_dsgdam"):
        simulate(out=tmp_path, resume=True, steps=20)
    assert list_checkpoints(tmp_path)


def test_checkpoint_write_does_not_block_steps(tmp_path, monkeypatch):
    write, blocked_writes = TensorFile.write, []

    def write_after_last_step(tensor_file, path, file_type):
        if file_type == "checkpoint" and tensor_file.metadata["standing"]["step"] == 100:
            wait_until(lambda: len(RunDirectory(tmp_path).open_metrics_log().records) == 5)
            blocked_writes.append(path)
        write(tensor_file, path, file_type)

    monkeypatch.setattr(TensorFile, "write", write_after_last_step)
    assert simulate(**OPTIONS, steps=400, out=tmp_path).summary["status"] == "complete"
    assert len(blocked_writes) == 1


@pytest.fixture
def simulate_process(tmp_path, throttle):
    """A throttled `dsgdam simulate` process that has written a checkpoint."""
    out, options = tmp_path / "run", OPTIONS | throttle.enable_from_step(100) | {"steps": 300}
    process = start_command(tmp_path / "log", "simulate", "--out", out, **options)
    wait_until(lambda: list_checkpoints(out))
    yield process
    process.kill()


def assert_resume_is_bitwise_identical(out):
    resumed = simulate(out=out, resume=True)
    assert is_bitwise_equal(resumed.weights, simulate(**OPTIONS, steps=300).weights)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_writes_checkpoint_and_exits(
    tmp_path, throttle, simulate_process, signal_number
):
    process, out = simulate_process, tmp_path / "run"
    psutil.Process(process.pid).send_signal(signal_number)
    process.join(TIMEOUT)
    summary = RunDirectory(out).read_summary().to_stored()
    assert (process.exitcode, summary["status"], summary["stopped"]) == (3, "partial", True)
    assert list_checkpoints(out)[-1].stem.endswith(f"step-{summary['steps']}")
    throttle.release()
    assert_resume_is_bitwise_identical(out)


def test_file_size_limit_is_reported_and_keeps_checkpoint(tmp_path, throttle, simulate_process):
    process, out = simulate_process, tmp_path / "run"
    (checkpoint,) = list_checkpoints(out)
    content = checkpoint.read_bytes()
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (len(content) // 2,) * 2)
    throttle.release()
    process.join(TIMEOUT)
    log_text = (tmp_path / "log").read_text()
    assert process.exitcode == 1
    assert "free some space" in log_text
    assert "Traceback" not in log_text
    assert list((out / "checkpoints").iterdir()) == [checkpoint]
    assert checkpoint.read_bytes() == content
    assert_resume_is_bitwise_identical(out)
