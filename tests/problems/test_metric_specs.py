import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from flower_dsgdam import Fair, InputError, MetricDirection, MetricScale, MetricSpec, simulate
from flower_dsgdam.metrics.specs import resolve_metric_spec
from flower_dsgdam.problems import PROBLEMS, Quadratic
from flower_dsgdam.report.record import RunRecord
from tests.support.cli import run_cli


class QuadraticWithRecall(Quadratic):
    """Inference from the names would put `distance` first, and format `recall` as 0.5."""

    metric_specs = (MetricSpec("recall", "maximize", "unit-interval"), *Quadratic.metric_specs)

    def evaluate(self, x, y, test):
        return super().evaluate(x, y, test) | {"recall": 0.5}


@pytest.mark.parametrize("name", PROBLEMS)
def test_builtin_problem_declares_its_metrics_in_order(name):
    summary = simulate(problem=name, workers=2, steps=1).summary
    specs = PROBLEMS[name].metric_specs
    names = [spec.name for spec in specs]
    assert [key for key in summary if key in names] == names
    assert MetricDirection.NONE not in {spec.direction for spec in specs}


def test_robust_loss_is_minimized():
    spec = resolve_metric_spec("robust_loss", PROBLEMS["robust"].metric_specs)
    assert spec.direction is MetricDirection.MINIMIZE


@pytest.mark.parametrize(
    ("name", "direction", "scale"),
    [
        ("val_auc", "maximize", "unit-interval"),
        ("top5_accuracy", "maximize", "unit-interval"),
        ("weight_norm", "minimize", "logarithmic"),
        ("distance", "minimize", "logarithmic"),
        ("gradient_norm", "minimize", "logarithmic"),
        ("consensus_error", "minimize", "logarithmic"),
        ("normal_fraction", "none", "linear"),
        ("test_loss", "none", "linear"),
    ],
)
def test_undeclared_metric_is_inferred_from_name(name, direction, scale):
    assert resolve_metric_spec(name, Fair.metric_specs) == MetricSpec(name, direction, scale)


def test_first_declaration_overrides_later_ones_and_inference():
    spec = MetricSpec("test_accuracy", MetricDirection.MINIMIZE)
    assert resolve_metric_spec("test_accuracy", (spec, *Fair.metric_specs)) is spec


def test_subclass_extends_declared_metrics(blobs):
    class WithMaxWeight(Fair):
        metric_specs = (*Fair.metric_specs, MetricSpec("max_weight", "minimize"))

        def metrics(self, x, y, batch):
            return {"max_weight": y.max()}

    summary = simulate(problem=WithMaxWeight(), data=blobs, steps=1).summary
    assert all(spec.name in summary for spec in WithMaxWeight.metric_specs)


@pytest.mark.parametrize("command", ["simulate", "launch"])
def test_command_output_and_report_use_declared_specs(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Loading a file adds its directory.
    options = ["--problem", f"{__file__}:QuadraticWithRecall", "--workers", 2, "--steps", 2]
    result = run_cli(command, *options, "--out", tmp_path)
    assert "step 2/2, recall 0.5000, distance" in result.stderr
    assert "recall 0.5000, distance" in result.stdout
    assert RunRecord.read(tmp_path).metric_specs == list(QuadraticWithRecall.metric_specs)
    assert "<dt>recall</dt><dd>0.5000</dd>" in (tmp_path / "report.html").read_text("utf-8")


def test_stored_specs_have_stable_keys_and_reject_unknown_ones(tmp_path):
    simulate(problem="quadratic", workers=2, steps=1, out=tmp_path)
    path = tmp_path / "metric_specs.json"
    entry = {"name": "distance", "direction": "minimize", "scale": "logarithmic"}
    assert json.loads(path.read_text()) == {"format": 1, "metrics": [entry]}
    path.write_text(json.dumps({"format": 1, "metrics": [entry | {"unit": "m"}]}))
    with pytest.raises(InputError, match=r"metrics\.0\.unit"):
        RunRecord.read(tmp_path)


def test_spec_converts_strings_to_enums():
    spec = MetricSpec("recall", "maximize", "unit-interval")
    assert spec.direction is MetricDirection.MAXIMIZE
    assert spec.scale is MetricScale.UNIT_INTERVAL
    assert MetricSpec(**json.loads(json.dumps(asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", "minimize"), "name .* got ''"),
        (("error", "lower"), "direction .* got 'lower'"),
        (("error", "minimize", "log"), "scale .* got 'log'"),
    ],
)
def test_invalid_spec_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        MetricSpec(*arguments)


def test_importing_specs_does_not_import_torch():
    code = "import sys; from flower_dsgdam import MetricSpec; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
