"""Models and run directories of release 0.1.0 open, and predict as they did."""

import csv

import pytest
import torch
from safetensors.torch import load_file

from flower_dsgdam import load_model
from tests.compatibility.cases import CASES
from tests.compatibility.stored_runs import (
    TOLERANCE,
    assert_metrics_match,
    assert_values_match,
    materialize_fixture,
    read_expected,
    read_metrics,
    run_cli,
)

PREDICTING_CASES = [name for name, case in CASES.items() if case.prediction_input]


@pytest.mark.parametrize("name", CASES)
def test_load_model_restores_weights_threshold_and_classes(name, tmp_path):
    run, expected = materialize_fixture(name, tmp_path), read_expected(name)
    directory = run.run_directories[0]
    model = load_model(directory, run.case.build_module())
    stored_weights = load_file(directory / "model.safetensors")
    torch.testing.assert_close(dict(model.module.state_dict()), stored_weights, rtol=0, atol=0)
    assert model.threshold == expected["threshold"]
    assert list(model.encoding.classes or ()) == (expected["classes"] or [])


@pytest.mark.parametrize("name", PREDICTING_CASES)
def test_predict_matches_release(name, tmp_path):
    run, expected = materialize_fixture(name, tmp_path), read_expected(name)
    model = load_model(run.run_directories[0], run.case.build_module())
    predictions = model.predict(tmp_path / run.case.prediction_input)
    if expected["classes"]:
        assert predictions.labels == expected["labels"]
    else:
        assert_values_match(predictions.labels, expected["labels"])
    assert_values_match(predictions.scores, expected["scores"])


@pytest.mark.parametrize("name", [name for name in PREDICTING_CASES if name != "batch_norm"])
def test_predict_command_matches_release(name, tmp_path):
    run, expected = materialize_fixture(name, tmp_path), read_expected(name)
    output = run_cli("predict", run.run_directories[0], tmp_path / run.case.prediction_input)
    rows = list(csv.DictReader(output.splitlines()))
    if expected["classes"]:
        assert [row["label"] for row in rows] == expected["labels"]
    column, key = ("score", "scores") if expected["classes"] else ("label", "labels")
    if expected[key]:
        values = [float(row[column]) for row in rows]
        assert values == pytest.approx(expected[key], abs=TOLERANCE, rel=TOLERANCE)


@pytest.mark.parametrize("name", CASES)
def test_report_command_renders_stored_run(name, tmp_path):
    run = materialize_fixture(name, tmp_path)
    directory = run.run_directories[0]
    run_cli("report", directory)
    status = "complete" if run.case.is_complete else "partial"
    assert status in (directory / "report.html").read_text()


@pytest.mark.parametrize("name", CASES)
def test_init_starts_from_stored_model_and_dual(name, tmp_path):
    run = materialize_fixture(name, tmp_path)
    result = run.start_new_run(
        algorithm="local-sgda", optimism=None, compress=None, step_size=1e-12
    )
    expected = read_expected(name)["init_metrics"]
    del expected["gradients"], expected["exchanges"]  # These depend on the method.
    assert_metrics_match(result.metrics[0], expected)
    stored_dual = load_file(run.run_directories[0] / "dual.safetensors")
    torch.testing.assert_close(result.dual, stored_dual)


def test_init_option_of_command_starts_from_stored_model(tmp_path):
    run = materialize_fixture("table", tmp_path)
    data_arguments = ["--data", tmp_path / "inputs/sites", "--label", "outcome"]
    output_arguments = ["--steps", 1, "--out", tmp_path / "new"]
    run_cli("simulate", "--init", run.directory, *data_arguments, *output_arguments)
    expected_auc = read_expected("table")["init_metrics"]["test_auc"]
    assert_metrics_match(read_metrics(tmp_path / "new")[0], {"test_auc": expected_auc})
