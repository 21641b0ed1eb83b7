import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import Dataset

from flower_dsgdam.errors import InputError

INPUTS = torch.arange(60.0).view(20, 3)
LABELS = torch.arange(20) % 2


class FunctionDataset(Dataset):
    def __init__(self, make_item):
        self.make_item = make_item

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return self.make_item(row)


@pytest.mark.parametrize("labels", [LABELS, 2 * LABELS - 1, LABELS.bool(), LABELS.float()[:, None]])
def test_labels_become_class_indices_and_inputs_are_unchanged(prepare_data, labels):
    inputs, targets = prepare_data([(INPUTS, labels)], train_on_all_rows=True).get_train_batch()
    assert_close((inputs, targets), (INPUTS.double(), LABELS))


def test_target_either_preserves_tensors(prepare_data):
    tokens = torch.arange(40, dtype=torch.int32).view(20, 2)
    prepared = prepare_data([(tokens, INPUTS, 2 * LABELS)], target="either", train_on_all_rows=True)
    assert_close(prepared.get_train_batch(), (tokens, INPUTS.double(), 2 * LABELS))
    assert prepared.encoding.classes == ("0", "1", "2")
    assert torch.equal(prepared.shards.train.targets, 2 * LABELS)


def test_labels_and_test_rows_are_optional(prepare_data):
    # Two rows are too few to hold one out.
    prepared = prepare_data(INPUTS[:2], workers=2, target="either")
    (batch,) = prepared.shards.train.get_batch(torch.zeros(4, 7, dtype=torch.int64))
    assert batch.shape == (4, 7, 3)
    assert (prepared.encoding.classes, prepared.shards.test) == (None, None)


def test_dataset_matches_equivalent_tensors(prepare_data):
    dataset = FunctionDataset(lambda row: (INPUTS[row].numpy(), 2 * (row % 2) - 1))
    assert_close(
        prepare_data(dataset, workers=3).get_train_batch(),
        prepare_data((INPUTS, LABELS), workers=3).get_train_batch(),
    )


def test_random_transforms_depend_only_on_seeds(prepare_data):
    rng_state = torch.get_rng_state()
    dataset = prepare_data(FunctionDataset(lambda row: (torch.rand(2), row % 2))).shards.train
    inputs, _ = dataset.get_batch(torch.tensor([0, 0, 0]), torch.tensor([5, 6, 5]))
    assert torch.equal(inputs[0], inputs[2])
    assert not torch.equal(inputs[0], inputs[1])
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((INPUTS, LABELS[1:]), r"\[20, 19\] rows"),
        ((INPUTS.numpy(), LABELS), "pass a path, a tensor"),
        ((INPUTS.to_sparse(), LABELS), "is sparse"),
        (INPUTS, "requires class labels"),
        ((INPUTS * torch.nan, LABELS), "contains NaN"),
        ([(INPUTS, LABELS), (INPUTS[:, :2], LABELS)], "at w0 but .* at w1"),
        (FunctionDataset(lambda row: (torch.zeros(row), 0)), "Item 1 .* has the shapes"),
        (FunctionDataset(lambda row: ("text", 0)), "cannot be converted to tensors"),
    ],
)
def test_invalid_data_is_rejected(prepare_data, data, message):
    with pytest.raises(InputError, match=message):
        prepare_data(data)
