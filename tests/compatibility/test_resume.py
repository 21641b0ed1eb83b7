"""Simulated and launched runs of release 0.1.0 resume to what that release reaches."""

import shutil

import pytest

from flower_dsgdam import simulate
from tests.compatibility.cases import select_cases
from tests.compatibility.file_keys import assert_run_has_format_1_keys
from tests.compatibility.stored_runs import (
    FIXTURES,
    StoredRun,
    assert_resumed_as_released,
    assert_values_match,
    has_stored_metrics,
    materialize_fixture,
    read_final_tensors,
    read_metrics,
)


@pytest.mark.parametrize("name", select_cases("simulate") + select_cases("launch"))
def test_resume_matches_release_and_writes_format_1_keys(name, tmp_path):
    run = materialize_fixture(name, tmp_path)
    run.resume()
    assert_resumed_as_released(run)
    assert_run_has_format_1_keys(run)


def test_new_run_writes_format_1_keys(tmp_path):
    shutil.copytree(FIXTURES / "inputs", tmp_path / "inputs")
    run = StoredRun("table", tmp_path)
    simulate(out=run.directory, model="linear", **run.build_options())
    assert_run_has_format_1_keys(run)


def test_resume_falls_back_to_previous_checkpoint_if_newest_is_corrupt(tmp_path):
    baseline = materialize_fixture("table", tmp_path / "baseline")
    baseline.resume()
    run = materialize_fixture("table", tmp_path / "corrupt")
    newest = max(run.directory.glob("checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-4] + b"\xff" * 4)
    run.resume()
    assert_values_match(read_final_tensors(run.directory), read_final_tensors(baseline.directory))
    assert read_metrics(run.directory)[:2] == read_metrics(FIXTURES / "table")[:2]
    assert not has_stored_metrics(run, run.directory)


def test_resume_assertion_detects_restart(tmp_path):
    run = materialize_fixture("table", tmp_path)
    for checkpoint in run.directory.glob("checkpoints/*"):
        checkpoint.unlink()
    run.resume()
    with pytest.raises(AssertionError, match="did not use its checkpoint"):
        assert_resumed_as_released(run)
