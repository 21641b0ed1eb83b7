import pytest

from flower_dsgdam import InputError, simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.configuration import get_hyperparameter_types
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.cli import run_cli

ALL_HYPERPARAMETERS = {
    name for method in METHODS.values() for name in get_hyperparameter_types(method)
}
KAPPA = 1.5


def configure_method(**options):
    return simulate(problem="quadratic", steps=1, **options).summary["method"]


@pytest.mark.parametrize("name", METHODS)
def test_hyperparameter_of_another_method_is_rejected(name):
    unsupported = ALL_HYPERPARAMETERS - get_hyperparameter_types(METHODS[name]).keys()
    assert unsupported
    for key in unsupported:
        with pytest.raises(InputError, match=f"hyperparameter '{key.replace('_', '-')}'"):
            resolve_run_spec({"algorithm": name, key: 1})


def test_cli_rejects_unsupported_hyperparameter_and_writes_nothing(tmp_path):
    result = run_cli("simulate", "--algorithm", "dsgda", "--gamma", 1, "--out", tmp_path / "run")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "'gamma'; they have step-size" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eta": 1.5}, "eta must be"),
        ({"rho_eta2_y": 1}, "rho-eta2 must"),
        ({"beta_hat": 3}, "beta-hat × eta"),
        ({"eta": 1, "beta_hat": 0.9}, "on this graph"),
        ({"gamma_x": -1}, "gamma must"),
        ({"step_size": -0.1}, "step-size must"),
        ({"partition": "label"}, "remove 'partition'"),
        ({"step_size": "nan"}, "finite"),
        ({"step_size": 0.1, "beta": 0.1}, "both set the step size"),
        ({"algorithm": "dm-hsgd", "storm_weight": 0}, "storm-weight must"),
        ({"algorithm": "dm-gda", "eta": 0}, "eta must"),
        ({"algorithm": "dgda-vr", "restart_every": 0}, "restart-every must"),
        ({"algorithm": "dgda-vr", "large_batch_size": 0}, "large-batch-size"),
        ({"algorithm": "dream", "restart_probability": 2}, "restart-probability must"),
        ({"algorithm": "dream", "mix_rounds": 0}, "mix-rounds must"),
        ({"algorithm": "smoothed-sagda", "workers": 2}, "at most 1 worker"),
        ({"algorithm": "smoothed-sagda", "local_steps": 5}, "local-steps"),
        ({"algorithm": "smoothed-sagda", "compress": "int8"}, "compress"),
        ({"algorithm": "local-sgda", "compress": "int8"}, "compress must be none"),
        ({"algorithm": "local-sgda", "decay": -1}, "decay must"),
        ({"algorithm": "local-sgda-plus", "snapshot_every": 15}, "multiple of local-steps"),
    ],
)
def test_invalid_hyperparameter_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        configure_method(**options)


@pytest.mark.parametrize(
    ("name", "powers", "other_values"),
    [
        ("smoothed2-dsgdam", (0.5, 0.5), {"eta": 0.1, "rho-eta2-y": 0.01, "gamma-x": 0.01}),
        ("dsgda", (3, 1), {}),
        ("dm-hsgd", (3, 1), {"storm-weight-x": 0.01}),
        ("dgda-vr", (3, 1), {"restart-every": 100, "large-batch-size": "full"}),
        ("dream", (2, 0), {"restart-probability": 100**0.5 / (100 * 10**0.5)}),
    ],
)
def test_paper_preset_has_published_values(name, powers, other_values):
    expected = {"step-size-x": 0.01 / KAPPA ** powers[0], "step-size-y": 0.01 / KAPPA ** powers[1]}
    method = configure_method(algorithm=name, preset="paper")
    assert {key: method[key] for key in expected | other_values} == pytest.approx(
        expected | other_values
    )


def test_suffixed_key_overrides_pair_key_and_preset():
    method = configure_method(preset="paper", gamma_y=3, gamma=2, step_size_x=0.5, eta=0.2)
    assert (method["gamma-x"], method["gamma-y"], method["step-size-x"]) == (2, 3, 0.5)
    assert method["step-size-y"] == pytest.approx(0.2 * 0.1 / KAPPA**0.5)
