"""The run directory is locked before it is checked, and before any data is loaded."""

import pytest

from flower_dsgdam import InputError, Quadratic, simulate
from flower_dsgdam.runtime.launcher import run_launch
from flower_dsgdam.runtime.resume import load_run_spec
from flower_dsgdam.runtime.simulator import run_simulation
from flower_dsgdam.storage.run_directory import RunDirectory

OPTIONS = {"problem": "quadratic", "workers": 2, "steps": 2}

every_runtime = pytest.mark.parametrize("run", [run_simulation, run_launch])


@every_runtime
def test_directory_that_was_filled_after_resolving_is_rejected(tmp_path, run):
    spec = load_run_spec(None, OPTIONS | {"seed": 1, "out": tmp_path})
    simulate(**OPTIONS, out=tmp_path)
    with pytest.raises(InputError, match="is not empty"):
        run(spec)
    assert RunDirectory(tmp_path).read_options()["seed"] == 0


@every_runtime
def test_directory_is_locked_while_data_loads(tmp_path, run):
    out = tmp_path / "runs/new"

    class StartsSecondRun(Quadratic):
        def data(self, worker, workers):
            simulate(**OPTIONS, out=out)

    with pytest.raises(InputError, match="Another process is running"):
        run(load_run_spec(None, OPTIONS | {"problem": StartsSecondRun(), "out": out}))
    assert not any(tmp_path.iterdir())


def test_invalid_input_keeps_an_existing_empty_directory(tmp_path):
    with pytest.raises(InputError, match="absent"):
        simulate(data=tmp_path / "absent.csv", out=tmp_path)
    assert list(tmp_path.iterdir()) == []
