import csv
import io

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from flower_dsgdam import load_model, simulate
from tests.support.cli import run_cli

MARKUP, FORMULA = "<script>alert(1)</script>", "=SUM(A1:A9)"


def write_csv(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def make_visits(seed, row_count=600):
    generator = np.random.default_rng(seed)
    age, ward = (
        generator.normal(60, 15, row_count).round(),
        generator.choice(["a", "b", MARKUP], row_count),
    )
    risk = (age - 60) / 15 + (ward == "b") + generator.normal(0, 0.5, row_count)
    return {
        f"{MARKUP} id": [f"P{row:05}" for row in range(row_count)],
        "age": age,
        MARKUP: ward,
        "outcome": np.where(risk > 1.5, FORMULA, "home"),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("visits")
    files = {
        "data": write_csv(directory / "a.csv", make_visits(0)),
        "test": write_csv(directory / "b.csv", make_visits(1)),
    }
    return directory / "run", simulate(
        **files, label="outcome", steps=300, out=directory / "run"
    ).summary


def run_predict(run, file):
    result = run_cli("predict", run, file)
    assert result.exit_code == 0
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_scores_of_unlabeled_file_give_the_reported_auc(run, tmp_path):
    (directory, summary), columns = run, make_visits(1)
    positive = columns.pop("outcome") == FORMULA
    rows = run_predict(directory, write_csv(tmp_path / "new.csv", dict(reversed(columns.items()))))
    scores = [float(row["score"]) for row in rows]
    assert roc_auc_score(positive, scores) == pytest.approx(summary["test_auc"], abs=1e-4)
    assert f1_score(positive, [row["label"] != "home" for row in rows]) > 0.7
    assert load_model(directory).predict(tmp_path / "new.csv").scores == pytest.approx(scores)


def test_unseen_categories_and_missing_values_are_scored(run, tmp_path):
    file = write_csv(tmp_path / "new.csv", {"age": [20, 95, ""], MARKUP: ["new", "new", "b"]})
    young, old, unknown = (float(row["score"]) for row in run_predict(run[0], file))
    assert young < unknown < old


def test_missing_column_is_named(run, tmp_path):
    result = run_cli(
        "predict", run[0], write_csv(tmp_path / "new.csv", {MARKUP: ["a"], "weight": [3]})
    )
    assert result.exit_code == 2
    assert "'age'" in result.stderr


def test_formulas_and_markup_are_escaped(run, tmp_path):
    labels = {
        row["label"] for row in run_predict(run[0], write_csv(tmp_path / "new.csv", make_visits(2)))
    }
    assert labels == {"home", f"'{FORMULA}"}
    page = (run[0] / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert MARKUP not in page
