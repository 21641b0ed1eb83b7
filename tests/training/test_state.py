"""A checkpoint whose keys differ from the schema is rejected, never loaded with defaults."""

import pytest
import torch

from flower_dsgdam import InputError
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec


@pytest.fixture
def spec(blobs):
    return resolve_run_spec({"problem": "fair", "data": blobs, "workers": 3, "steps": 10})


@pytest.fixture
def checkpoint(spec):
    trainer = build_simulation_trainer(spec)
    trainer.run(target_step=4)
    return trainer.state_dict().copy()


def test_state_dict_continues_bitwise_identically(spec, checkpoint):
    trainer = build_simulation_trainer(spec, initial_state=checkpoint)
    assert trainer.step == 4
    expected = build_simulation_trainer(spec).run().model.tensors
    torch.testing.assert_close(trainer.run().model.tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("get_mapping", "key", "new_key"),
    [
        (lambda file: file.metadata["standing"], "backoffs", "rollback_count"),
        (lambda file: file.metadata["standing"], "good_step", None),
        (lambda file: file.metadata, "workers", "worker_names"),
        (lambda file: file.tensors, "good point", "rollback_parameters"),
        (lambda file: file.tensors, "state pull", "state mixing_delta"),
    ],
)
def test_renamed_or_missing_key_is_rejected(spec, checkpoint, get_mapping, key, new_key):
    mapping = get_mapping(checkpoint)
    value = mapping.pop(key)
    if new_key:
        mapping[new_key] = value
    with pytest.raises(InputError, match=key.removeprefix("state ")):
        build_simulation_trainer(spec, initial_state=checkpoint).setup()


def test_unknown_key_is_rejected(spec, checkpoint):
    checkpoint.metadata["standing"]["privacy_budget"] = 1.0
    with pytest.raises(InputError, match="privacy_budget"):
        build_simulation_trainer(spec, initial_state=checkpoint)
