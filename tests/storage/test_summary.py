import json
from pathlib import Path

import pytest

from flower_dsgdam import InputError, load_model, simulate
from flower_dsgdam.storage.summary import FailureKind, RunSummary, read_summary, select_best_result
from flower_dsgdam.storage.tensor_file import TensorFile

FIXTURE = Path(__file__).parents[1] / "compatibility/fixtures/table"
STORED = json.loads((FIXTURE / "summary.json").read_text())


def test_stored_summary_round_trips_with_its_key_order():
    assert json.dumps(RunSummary.from_stored(STORED).to_stored()) == json.dumps(STORED)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"reason": "The run diverged by step 100."}, FailureKind.DIVERGED),
        ({"reason": "Cannot write the file."}, FailureKind.ERROR),
        ({"reason": "Cannot write /divergent.", "failure_kind": "error"}, FailureKind.ERROR),
    ],
)
def test_failure_kind_is_migrated_only_if_it_is_not_stored(changes, expected):
    assert RunSummary.from_stored(STORED | {"status": "failed"} | changes).failure_kind is expected


def test_diverged_run_reports_failure_kind_as_plain_string():
    summary = simulate(problem="quadratic", step_size=1e6, steps=100).summary
    assert repr([summary["status"], summary["failure_kind"]]) == "['failed', 'diverged']"


@pytest.mark.parametrize("changes", [{"format": 2}, {"status": "done"}, {"unknown": "text"}])
def test_invalid_summary_is_rejected(tmp_path, changes):
    (tmp_path / "summary.json").write_text(json.dumps(STORED | changes))
    with pytest.raises(InputError, match=next(iter(changes))):
        read_summary(tmp_path)


def test_unknown_model_metadata_key_is_rejected(tmp_path):
    stored = TensorFile.read(FIXTURE / "model.safetensors", "model")
    stored.metadata["unknown"] = 1
    stored.write(tmp_path / "model.safetensors", "model")
    with pytest.raises(InputError, match="'unknown'"):
        load_model(tmp_path)


def test_select_best_result_orders_by_step_then_success_then_coverage():
    best = RunSummary.from_stored(STORED)
    summaries = {
        "left early": best.replace(step_count=1),
        "failed": best.as_failed(FailureKind.DIVERGED, ""),
        "isolated": best.replace(unrepresented_workers=["a"]),
        "best": best,
    }
    for expected in reversed(list(summaries)):
        assert select_best_result(summaries) == expected
        del summaries[expected]
