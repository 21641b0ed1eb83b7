"""A resume or a replay of `settings.toml` continues the same run, or names the difference."""

from dataclasses import dataclass, field

import networkx as nx
import pytest
import torch
from torch import nn

from flower_dsgdam import AUC, InputError, Problem, Quadratic, simulate
from flower_dsgdam.config import stored_options
from flower_dsgdam.runtime.resume import load_run_spec
from tests.support.weights import is_bitwise_equal

OPTIONS = {"workers": 2, "steps": 2}
INPUTS = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
DATA = (INPUTS, (INPUTS[:, 0] > 0).long())


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("flower_dsgdam.runtime.lifecycle.write_report", lambda _: None)


class Scaled(Problem):
    def __init__(self, scale=1.0):
        self.scale = scale

    def variables(self):
        return nn.Linear(5, 1), torch.zeros(1)

    def loss(self, x, y, batch):
        return self.scale * x(batch[0]).square().mean() - y.square().sum()


@dataclass
class Seeded(Quadratic):
    seed: int = 0
    site: str = field(default="", compare=False)


class Stateless(Problem):
    def variables(self):
        return nn.Linear(5, 1), torch.zeros(1)

    def loss(self, x, y, batch):
        return x(batch[0]).square().mean() - y.square().sum()


class OtherStateless(Stateless):
    pass


class OtherScaled(Scaled):
    pass


@dataclass
class Caching(Quadratic):
    last_worker: int = field(default=-1, init=False)

    def __post_init__(self):
        self.cache, self.history = None, []

    def data(self, worker, workers):
        self.cache = rows = super().data(worker, workers)
        self.last_worker = worker
        self.history.append(worker)
        return rows


def build_module(activation):
    return nn.Sequential(nn.Linear(5, 3), activation, nn.Linear(3, 1))


@pytest.mark.parametrize(
    ("stored", "changed", "message"),
    [
        ({}, {"seed": 1}, "seed from 0 to 1"),
        ({}, {"positive": 3}, "positive from unset to 3"),
        ({}, {"eta": 0.5}, "eta from unset to 0.5"),
        ({}, {"steps": 1}, "steps must be >= 2"),
        ({}, {"data": DATA}, "data from unset to a Python object"),
        ({}, {"problem": AUC(regularization=0.5)}, "regularization from 0.001 to 0.5"),
        ({"problem": AUC(regularization=0.5)}, {}, r"problem=AUC\(regularization=0.5\)"),
        ({"problem": AUC(regularization=0.5)}, {"problem": AUC()}, "regularization from 0.5"),
        ({"data": DATA}, {}, "pass data again"),
        ({"data": DATA}, {"data": "digits"}, "data from a Python object to digits"),
        ({"data": DATA, "problem": Scaled(2.0)}, {"data": DATA, "problem": Scaled()}, "scale"),
        (
            {"data": DATA, "problem": Scaled()},
            {"data": DATA, "problem": OtherScaled()},
            "OtherScaled",
        ),
        (
            {"data": DATA, "problem": Stateless()},
            {"data": DATA, "problem": OtherStateless()},
            "OtherStateless",
        ),
        ({"problem": Seeded()}, {"problem": Seeded(), "seed": 1}, "change seed from 0 to 1"),
        (
            {"data": DATA, "model": build_module(nn.Tanh())},
            {"data": DATA, "model": build_module(nn.ReLU())},
            "model from Sequential",
        ),
        (
            {"workers": 3, "topology": nx.path_graph(3)},
            {"topology": nx.cycle_graph(3)},
            "graph from",
        ),
    ],
)
def test_resume_rejects_change_and_keeps_files(tmp_path, stored, changed, message):
    simulate(out=tmp_path, **OPTIONS | stored)
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        simulate(out=tmp_path, resume=True, **changed)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == contents


@pytest.mark.parametrize(
    ("stored", "repeated"),
    [
        ({"problem": AUC(regularization=1)}, {"problem": AUC(regularization=1.0)}),
        ({"problem": AUC()}, {}),
        ({"regularization": "1"}, {"regularization": 1.0, "model": "linear"}),
        ({"problem": Seeded(site="a")}, {"problem": Seeded(site="b")}),
    ],
)
def test_resume_with_equivalent_options_is_bitwise_identical(tmp_path, stored, repeated):
    simulate(out=tmp_path, **OPTIONS | stored)
    resumed = simulate(out=tmp_path, resume=True, steps=4, **repeated)
    assert is_bitwise_equal(resumed.weights, simulate(**OPTIONS | stored | {"steps": 4}).weights)


@pytest.mark.parametrize(
    "objects",
    [{"data": DATA}, {"problem": AUC(regularization=0.5)}, {"topology": nx.path_graph(2)}],
    ids=lambda objects: next(iter(objects)),
)
def test_settings_replay_requires_the_objects(tmp_path, objects):
    original = simulate(out=tmp_path, **OPTIONS, **objects)
    with pytest.raises(InputError, match=f"pass {next(iter(objects))} again"):
        simulate(tmp_path / "settings.toml")
    replayed = simulate(tmp_path / "settings.toml", **objects)
    assert is_bitwise_equal(replayed.weights, original.weights)


def test_problem_that_changes_its_attributes_resumes(tmp_path):
    problem = Caching()
    simulate(**OPTIONS, problem=problem, out=tmp_path)
    for steps, resumed_problem in ((3, problem), (4, Caching())):
        resumed = simulate(problem=resumed_problem, out=tmp_path, resume=True, steps=steps)
    assert is_bitwise_equal(
        resumed.weights, simulate(problem=Caching(), workers=2, steps=4).weights
    )


def test_problem_object_with_only_defaults_resumes_by_name(tmp_path):
    simulate(**OPTIONS, problem=Seeded(), out=tmp_path)
    resumed = simulate(out=tmp_path, resume=True, steps=4)
    assert is_bitwise_equal(resumed.weights, simulate(problem=Seeded(), workers=2, steps=4).weights)


def test_implicit_default_applies_only_to_stored_options(tmp_path, monkeypatch):
    simulate(out=tmp_path, **OPTIONS)
    monkeypatch.setitem(stored_options.IMPLICIT_DEFAULTS, "local-steps", 1)
    assert load_run_spec(tmp_path / "settings.toml", {}).config.local_steps == 1
    assert load_run_spec(None, {}).config.local_steps is None
    simulate(out=tmp_path, resume=True, steps=4)
    assert "local-steps = 1" in (tmp_path / "settings.toml").read_text()
