"""Full file systems and unreadable checkpoints."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flower_dsgdam import InputError, simulate
from flower_dsgdam.errors import RunError
from tests.support.weights import is_bitwise_equal

OPTIONS = {"workers": 3, "eval_every": 5, "checkpoint_every": 0}


@pytest.fixture(autouse=True)
def disable_report(monkeypatch):
    monkeypatch.setattr("flower_dsgdam.runtime.lifecycle.write_report", lambda _: None)


@pytest.fixture
def small_disk(tmp_path):
    """A 1 MB tmpfs in a new mount namespace, accessed through `/proc/PID/root`."""
    if not shutil.which("unshare"):
        pytest.skip("requires unshare")
    script = 'mount -t tmpfs -o size=1m small "$0" && echo up && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("requires permission to mount")
        yield Path(f"/proc/{namespace_process.pid}/root{tmp_path}")


def read_checkpoints(out):
    return {path.name: path.read_bytes() for path in (out / "checkpoints").iterdir()}


def test_full_disk_is_reported_and_resume_is_bitwise_identical(small_disk):
    out, filler_file = small_disk / "run", small_disk / "filler"
    block_size = os.statvfs(small_disk).f_bsize
    simulate(**OPTIONS, steps=10, out=out)
    original_checkpoints = read_checkpoints(out)
    for free_bytes in (0, block_size):  # Too few for settings.toml, then for a checkpoint.
        filler_file.write_bytes(b"")
        filler_file.write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))
        try:
            reason = simulate(out=out, resume=True, steps=20).summary["reason"]
        except RunError as error:
            reason = str(error)
        assert "No space left on device" in reason
        assert ("checkpoints" in reason) == bool(free_bytes)
        assert read_checkpoints(out) == original_checkpoints
    filler_file.unlink()
    resumed = simulate(out=out, resume=True, steps=20)
    assert is_bitwise_equal(resumed.weights, simulate(**OPTIONS, steps=20).weights)
    assert [record["step"] for record in resumed.metrics] == [0, 5, 10, 15, 20]


def test_unreadable_checkpoints_are_not_treated_as_corrupt(tmp_path, monkeypatch):
    simulate(**OPTIONS, steps=10, out=tmp_path)
    original_checkpoints, original_open = read_checkpoints(tmp_path), Path.open

    def deny_checkpoint_access(path, *arguments, **options):
        """File permissions have no effect on a test that runs as root."""
        if path.parent.name == "checkpoints":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return original_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", deny_checkpoint_access)
        with pytest.raises(InputError, match="Permission denied"):
            simulate(out=tmp_path, resume=True, steps=20)
    assert read_checkpoints(tmp_path) == original_checkpoints
