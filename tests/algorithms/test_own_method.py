"""User-defined methods, written as docs/methods.md describes."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
import torch
from safetensors.torch import load_file

from flower_dsgdam import InputError, Method, Pair, compare, simulate
from tests.support.cli import run_cli

METHODS_PAGE = Path(__file__).parents[2] / "docs" / "methods.md"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """The page's commands by name, with the page's files in the working directory."""
    text = METHODS_PAGE.read_text("utf-8")
    for name, content in re.findall(r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield {
        arguments[1]: arguments[1:]
        for arguments in map(str.split, re.findall("(?m)^dsgdam .*", text))
    }
    sys.modules.pop("optimistic", None)


def test_documented_method_is_compared_on_three_graphs(commands):
    result = run_cli(*commands["compare"])
    assert result.exit_code == 0, result.stderr
    assert all(f"{graph} graph" in result.stdout for graph in ("ring", "line", "star"))
    paths = Path("runs/three-graphs/runs").glob("*/*-optimistic/seed-0/summary.json")
    summaries = [json.loads(path.read_text()) for path in paths]
    assert [summary["method"]["optimism"] for summary in summaries] == [0.5] * 3
    assert min(summary["test_auc"] for summary in summaries) > 0.9


def test_documented_method_runs_on_peers(commands):
    result = run_cli(*commands["launch"], "--peer-timeout", 120)
    assert result.exit_code == 0, result.stderr
    simulated = simulate(algorithm="optimistic.py:Optimistic", workers=2, steps=200)
    assert simulated.summary["test_auc"] > 0.9
    launched = load_file("runs/optimistic/model.safetensors")
    torch.testing.assert_close(launched, simulated.weights, rtol=0, atol=1e-4)


@dataclass
class MomentumState:
    z: torch.Tensor
    z_old: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class HeavyBall(Method):
    """Descent with heavy-ball momentum."""

    step_size: Pair = Pair(0.05, 0.05)

    def init(self, z, step, oracle):
        return MomentumState(z, z.clone())

    def compute_next_point(self, state, step, oracle):
        extrapolated = 1.5 * state.z - 0.5 * state.z_old
        return oracle.add_fields(extrapolated, oracle.draw(step), (-self.step_size, state.z))

    def step(self, state, step, oracle, gossip):
        z_new = self.compute_next_point(state, step, oracle)
        state.z_old.copy_(state.z)
        state.z.copy_(z_new)


class RebindsState(HeavyBall):
    def init(self, z, step, oracle):
        return MomentumState(z, z)

    def step(self, state, step, oracle, gossip):
        state.z_old, state.z = state.z, self.compute_next_point(state, step, oracle)


class ReturnsNewState(HeavyBall):
    def step(self, state, step, oracle, gossip):
        return MomentumState(self.compute_next_point(state, step, oracle), state.z)


class HasIntegerField(HeavyBall):
    def init(self, z, step, oracle):
        return MomentumState(z, 0)


@dataclass(frozen=True, kw_only=True)
class HasBooleanField(HeavyBall):
    nesterov: bool = False


class MissingStep(Method):
    init = HeavyBall.init


class Undecorated(HeavyBall):
    step_size: Pair = Pair(0.01, 0.01)


@dataclass(frozen=True, kw_only=True)
class ShadowsRunOption(HeavyBall):
    steps: int = 3


def solve_quadratic(method, **hyperparameters):
    run_options = {"workers": 1, "steps": 150, "batch_size": "full"}
    return simulate(problem="quadratic", algorithm=method, **run_options, **hyperparameters)


def test_step_may_rebind_state_fields():
    result = solve_quadratic(RebindsState)
    assert result.summary["distance"] < 0.01
    assert result.summary["method"]["step-size-x"] == 0.05
    torch.testing.assert_close(result.weights, solve_quadratic(HeavyBall).weights, rtol=0, atol=0)


def test_step_returning_new_state_fails_run():
    summary = solve_quadratic(ReturnsNewState).summary
    assert summary["status"] == "failed"
    assert "Method.step()" in summary["reason"]


def test_non_tensor_state_field_is_rejected():
    with pytest.raises(InputError, match=r"Method\.init\(\).*z_old: int"):
        solve_quadratic(HasIntegerField)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (MissingStep, "has no step"),
        (Undecorated, "put @dataclass"),
        (ShadowsRunOption, "'steps' of ShadowsRunOption"),
    ],
)
def test_invalid_method_class_is_rejected(method, message):
    with pytest.raises(InputError, match=message):
        solve_quadratic(method)


def test_boolean_is_accepted_only_for_boolean_field():
    assert solve_quadratic(HasBooleanField, nesterov=True).summary["method"]["nesterov"] is True
    with pytest.raises(InputError, match="'step-size'"):
        solve_quadratic(HasBooleanField, step_size=True)


def test_files_with_same_name_load_distinct_methods(commands):
    Path("new").mkdir()
    Path("new/optimistic.py").write_text(Path("optimistic.py").read_text().replace("1.0", "0.25"))
    references = ["optimistic.py:Optimistic", "new/optimistic.py:Optimistic"]
    curves = compare(problem="quadratic", steps=1, algorithm=references).runs["All runs"]
    assert [runs[0].summary["method"]["optimism"] for runs in curves.values()] == [1.0, 0.25]


@pytest.mark.parametrize(
    ("name", "message"),
    [("old/optimistic.py:Optimistic", "no file old/optimistic.py"), ("optimistic.py", "py:NAME")],
)
def test_invalid_method_reference_is_rejected(commands, name, message):
    solve_quadratic("optimistic.py:Optimistic")
    with pytest.raises(InputError, match=message):
        solve_quadratic(name)


def test_file_name_is_resolved_on_import_path(commands, monkeypatch, tmp_path):
    sys.path.append(str(tmp_path))
    Path("other_directory").mkdir()
    monkeypatch.chdir("other_directory")
    assert solve_quadratic("optimistic.py:Optimistic").summary["status"] == "complete"


def test_pair_supports_scalar_arithmetic():
    assert 0.5 * Pair(1, 4) == Pair(1, 4) * 0.5 == Pair(1, 4) / 2 == Pair(0.5, 2)


def test_syntax_error_reports_line_number(commands):
    Path("optimistic.py").write_text("\ndef step(self state): ...")
    with pytest.raises(InputError, match="line 2"):
        solve_quadratic("optimistic.py:Optimistic")


@dataclass(frozen=True, kw_only=True)
class OverridesHooks(HeavyBall):
    """Uses the hooks and the `Advice` attributes of the example that the docs link."""

    restart_every: int
    large_batch_size: int | Literal["full"]

    @classmethod
    def defaults(cls, advice):
        assert (len(advice.topology.names), advice.local_steps) == (1, 1)
        assert advice.batch_rows > 0
        assert advice.smoothness
        assert advice.step_size(advice.tracking_stiffness()).x > 0
        return super().defaults(advice) | {
            "restart_every": round(2 / advice.storm_weight),
            "large_batch_size": advice.large_batch_size,
        }

    @classmethod
    def paper(cls, advice):
        return super().paper(advice) | {"restart_every": 100}

    def check(self, advice):
        super().check(advice)
        if self.restart_every < 1:
            raise InputError("restart-every must be >= 1.")


def test_documented_hooks_set_and_validate_hyperparameters():
    method = solve_quadratic(OverridesHooks).summary["method"]
    assert (method["restart-every"], method["large-batch-size"]) == (20, "full")
    assert solve_quadratic(OverridesHooks, preset="paper").summary["method"]["restart-every"] == 100
    with pytest.raises(InputError, match="restart-every"):
        solve_quadratic(OverridesHooks, restart_every=0)
