import pytest

from flower_dsgdam.config.options import RunConfig, Scope, read_options


@pytest.mark.parametrize(("value", "expected"), [(["a", 2], "a,2"), (1.0, "1.0"), ("a, b", "a, b")])
def test_positive_accepts_numbers_and_lists(value, expected):
    assert RunConfig.from_options({"positive": value}).positive == expected


def test_experiment_paths_are_relative_to_its_directory(tmp_path):
    (tmp_path / "rows.csv").touch()
    (file := tmp_path / "experiment.toml").write_text('data = "rows.csv"\nout = "runs/a"\n')
    assert read_options(file) == {"data": f"{tmp_path}/rows.csv", "out": f"{tmp_path}/runs/a"}


def test_only_documented_options_can_change_on_resume():
    mutable = {
        key for key in RunConfig.model_fields if Scope.RESUME not in RunConfig.get_scope(key)
    }
    assert mutable == {
        "steps",
        "eval_every",
        "device",
        "checkpoint_every",
        "peer_timeout",
        "start_timeout",
        "faults",
        "out",
        "resume",
    }
