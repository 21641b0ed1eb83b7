"""`dsgdam compare`, from the file to the report."""

import json

import pytest

from flower_dsgdam import InputError, MetricSpec, Quadratic, compare, simulate
from flower_dsgdam.algorithms.dsgda import Dsgda
from flower_dsgdam.experiments import comparison
from tests.support.cli import run_cli

QUADRATIC_OPTIONS = {"problem": "quadratic", "workers": 3, "steps": 40, "eval_every": 10}
SWEEP_TOML = """
problem = "quadratic"
noise = 1
workers = 3
steps = 100
seeds = 2

[[curve]]
name = "unstable"
algorithm = "dsgda"
step-size = 5.0

[[curve]]
algorithm = "dm-hsgd"
"""


def test_comparison_continues_after_a_diverged_run(tmp_path):
    # A byte order mark and CRLF, as Windows editors write them.
    (tmp_path / "sweep.toml").write_text(SWEEP_TOML, "utf-8-sig", newline="\r\n")
    result = run_cli("compare", tmp_path / "sweep.toml", "--out", tmp_path / "out", "--seed", 4)
    assert result.exit_code == 0, result.stderr
    assert "2 of 2 diverged" in result.stdout
    assert "2 of 2 diverged" in (tmp_path / "out" / "report.html").read_text("utf-8")
    runs = sorted(path.parent for path in (tmp_path / "out").glob("runs/*/*/*/report.html"))
    assert [run.name for run in runs] == ["seed-4", "seed-5"] * 2
    summaries = [json.loads((run / "summary.json").read_text()) for run in runs]
    assert [summary["status"] for summary in summaries] == ["failed"] * 2 + ["complete"] * 2
    assert summaries[2]["distance"] != summaries[3]["distance"]
    assert simulate(runs[3] / "settings.toml").summary["distance"] == summaries[3]["distance"]


@pytest.mark.parametrize(
    ("extra_line", "expected_error"),
    [
        ("gamma = 1", "curve 'dm-hsgd': Neither dm-hsgd nor"),
        ("storm-weight = 2", "storm-weight must be"),
        ("step-sise = 1", "did you mean 'step-size'"),
        ("step-size = []", "step-size must list at least one value"),
        (
            "tune.step-size = 0.1",
            "tune must map options to lists of values, got {'step-size': 0.1}",
        ),
        ("seeds = 3", "cannot have the key 'seeds'"),
        ("resume = true", "remove resume"),
        ("[[curves]]", "did you mean 'curve'"),
        ("[[curve", "not valid TOML"),
    ],
)
def test_invalid_last_curve_is_rejected_before_any_run(tmp_path, extra_line, expected_error):
    (tmp_path / "sweep.toml").write_text(SWEEP_TOML + extra_line)
    result = run_cli("compare", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert expected_error in result.stderr
    assert not (tmp_path / "out").exists()


def test_unknown_metric_is_rejected_before_any_run(tmp_path):
    with pytest.raises(InputError, match="did you mean 'distance'"):
        compare(**QUADRATIC_OPTIONS, metric="distanse", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_empty_file_is_rejected(tmp_path):
    (tmp_path / "sweep.toml").touch()
    result = run_cli("compare", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    assert (result.exit_code, "nothing to compare" in result.stderr) == (2, True)


def test_out_in_a_file_is_relative_to_that_file(tmp_path):
    (tmp_path / "sweep.toml").write_text('out = "occupied"' + SWEEP_TOML)
    (tmp_path / "occupied").touch()
    with pytest.raises(InputError, match="occupied is not empty"):
        compare(tmp_path / "sweep.toml")


def test_non_empty_output_directory_is_not_modified(tmp_path):
    (tmp_path / "report.html").write_text("existing")
    with pytest.raises(InputError, match="is not empty"):
        compare(**QUADRATIC_OPTIONS, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "existing"


def test_tuning_rejects_slow_and_diverging_step_sizes():
    result = compare(**QUADRATIC_OPTIONS, algorithm="dsgda", tune={"step_size": [0.001, 0.1, 50.0]})
    assert list(result.tuned.values()) == ["step-size = 0.1"]
    assert result.runs["All runs"]["dsgda"][0].summary["method"]["step-size-y"] == 0.1


def test_tuning_minimizes_robust_loss():
    options = {"problem": "robust", "algorithm": "dsgda", "workers": 2, "steps": 20}
    options["eval_every"] = 20  # Each evaluation runs an attack.
    result = compare(**options, metric="robust_loss", tune={"step_size": [1e-5, 0.1, 1e-4]})
    assert list(result.tuned.values()) == ["step-size = 0.1"]


def make_problem(*declared_specs):
    """A quadratic problem whose distance to the solution is also reported as `gap`."""

    class QuadraticWithGap(Quadratic):
        metric_specs = declared_specs

        def evaluate(self, x, y, test):
            metrics = super().evaluate(x, y, test)
            return metrics | {"gap": metrics["distance"]}

    return QuadraticWithGap()


@pytest.mark.parametrize(("direction", "expected"), [("minimize", 0.1), ("maximize", 0.001)])
def test_tuning_uses_the_first_declared_metric_and_its_direction(direction, expected):
    options = QUADRATIC_OPTIONS | {"problem": make_problem(MetricSpec("gap", direction))}
    result = compare(**options, algorithm="dsgda", tune={"step_size": [0.01, 0.001, 0.1]})
    assert list(result.tuned.values()) == [f"step-size = {expected}"]


def test_report_ranks_curves_by_the_declared_metric(tmp_path):
    problem = make_problem(MetricSpec("gap", "minimize", "logarithmic"))
    options = QUADRATIC_OPTIONS | {"problem": problem, "step_size": [0.001, 0.1]}
    result = compare(**options, algorithm="dsgda", out=tmp_path)
    page = result.report.read_text("utf-8")
    best_gap = min(run.summary["gap"] for (run,) in result.runs["All runs"].values())
    for text in ("final gap", "steps to 1e-6", f"<strong>{best_gap:.4g}</strong>"):
        assert text in page


def test_tuning_an_undeclared_metric_is_rejected_before_any_run(tmp_path):
    options = QUADRATIC_OPTIONS | {"problem": make_problem(), "out": tmp_path / "out"}
    with pytest.raises(InputError, match=r"MetricSpec\('gap', .* metric_specs"):
        compare(**options, metric="gap", tune={"step_size": [0.01, 0.1]})
    assert not (tmp_path / "out").exists()


def test_tuning_seed_differs_from_the_reported_seeds(monkeypatch):
    seeds = []

    def record_seed(spec, run_simulation=comparison.run_simulation):
        seeds.append(spec.config.seed)
        return run_simulation(spec)

    monkeypatch.setattr(comparison, "run_simulation", record_seed)
    compare(**QUADRATIC_OPTIONS, seed=4, seeds=2, tune={"step_size": [0.01, 0.1]})
    assert seeds == [1004, 1004, 4, 5]


def test_report_has_the_previous_runs_after_a_method_raises(tmp_path):
    class FailsOnStep(Dsgda):
        def step(self, *arguments):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        compare(**QUADRATIC_OPTIONS, algorithm=["dream", FailsOnStep], out=tmp_path)
    assert "dream" in (tmp_path / "report.html").read_text("utf-8")


def test_report_has_the_finished_runs_after_keyboard_interrupt(tmp_path, monkeypatch):
    def interrupt_dream(spec, run_simulation=comparison.run_simulation):
        if spec.config.algorithm == "dream":
            raise KeyboardInterrupt
        return run_simulation(spec)

    monkeypatch.setattr(comparison, "run_simulation", interrupt_dream)
    result = compare(**QUADRATIC_OPTIONS, algorithm=["dsgda", "dream"], out=tmp_path)
    assert (result.complete, list(result.runs["All runs"])) == (False, ["dsgda"])
    assert "(interrupted)" in result.report.read_text("utf-8")
