"""Validating a user's tensors or torch Dataset, and extracting the labels."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from flower_dsgdam.data.dataset import Batch, TargetType
from flower_dsgdam.data.formats.tensors import TensorRecords, get_dataset_item
from flower_dsgdam.data.preprocessing.labels import MAX_CLASSES, Labels
from flower_dsgdam.errors import InputError
from flower_dsgdam.seeding import fork_rng

Data = Tensor | tuple[Tensor, ...] | Dataset[Any]


def read_tensors(data: Data, target: TargetType, source_name: str) -> TensorRecords:
    """Validate `data` and extract its labels, which takes one pass over a Dataset."""
    if type(data) is TensorDataset:
        data = tuple(data.tensors)
    if isinstance(data, Dataset):
        row_count, shapes, label_tensor = _scan_dataset(data, source_name)
    else:
        data = _validate_tensors(data if isinstance(data, tuple) else (data,), source_name)
        # A user-defined problem may handle NaN, but the built-in losses do not.
        if target != "either" and any(tensor.isnan().any() for tensor in data):
            raise InputError(
                f"A tensor of {source_name} contains NaN; impute or remove those rows."
            )
        row_count, shapes = len(data[0]), [list(tensor.shape[1:]) for tensor in data]
        label_tensor = data[-1].cpu() if len(data) > 1 and data[-1].numel() == row_count else None

    encodes_labels = target in ("binary", "class")
    labels, class_count = None, None
    if label_tensor is not None:
        numbers = label_tensor.reshape(-1).double().numpy()
        labels = Labels.from_numbers(numbers)
        is_in_range = ((numbers >= 0) & (numbers < MAX_CLASSES)).all()
        if target == "either" and not label_tensor.is_floating_point() and is_in_range:
            class_count = int(numbers.max(initial=0)) + 1
    elif encodes_labels:
        raise InputError(
            f"This problem requires class labels, but {source_name} has none; "
            "pass (inputs, labels), with one label per row."
        )
    return TensorRecords(source_name, labels, data, row_count, shapes, encodes_labels, class_count)


def _validate_tensors(tensors: tuple[Any, ...], source_name: str) -> Batch:
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.dim() for tensor in tensors):
        raise InputError(
            f"Cannot use {source_name}; pass a path, a tensor with one row per example, "
            "a tuple of such tensors, a torch Dataset, or a list with one of these per worker."
        )
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise InputError(
            f"A tensor of {source_name} is sparse; call to_dense(), or use a LIBSVM file."
        )
    if len({len(tensor) for tensor in tensors}) > 1:
        raise InputError(
            f"The tensors of {source_name} have {[len(tensor) for tensor in tensors]} rows; "
            "their row counts must be equal."
        )
    return tuple(tensor.detach() for tensor in tensors)


def _scan_dataset(
    dataset: Dataset[Any], source_name: str
) -> tuple[int, list[list[int]], Tensor | None]:
    """The length, the shapes of an item's fields, and each item's last field if it is a scalar."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        raise InputError(
            f"The Dataset of {source_name} has no length; pass a non-empty map-style Dataset."
        )
    with fork_rng(0):
        first_item = get_dataset_item(dataset, 0, 0, source_name)
        shapes = [list(field.shape) for field in first_item]
        if len(first_item) < 2 or first_item[-1].numel() != 1:
            return len(dataset), shapes, None
        labels = []
        for row in range(len(dataset)):
            item = get_dataset_item(dataset, row, row, source_name)
            if (item_shapes := [list(field.shape) for field in item]) != shapes:
                raise InputError(
                    f"Item {row} of {source_name} has the shapes {item_shapes}, but item 0 has "
                    f"{shapes}; pad or resize the items to one shape."
                )
            labels.append(item[-1].item())
    dtype = torch.float64 if first_item[-1].is_floating_point() else None
    return len(labels), shapes, torch.tensor(labels, dtype=dtype)
