import pytest

from flower_dsgdam import InputError, simulate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eta": 2}, r"^eta .* got 2\.0"),
        ({"gamma": -1}, r"^gamma .* got -1\.0\.$"),
        ({"gamma_x": -1}, r"^gamma .* got -1\.0 for x and 0\.01 for y"),
        ({"eta": 1, "beta_hat": 0.9}, r"^beta-hat .*eta \(1\.0\).* got 0\.9"),
        ({"algorithm": "dream", "mix_momentum": 1}, r"^mix-momentum .* got 1\.0"),
        ({"algorithm": "local-sgda-plus", "snapshot_every": 15}, r"^snapshot-every .* got 15"),
    ],
)
def test_range_error_names_parameter_and_value(options, message):
    with pytest.raises(InputError, match=message):
        simulate(problem="quadratic", steps=1, **options)
