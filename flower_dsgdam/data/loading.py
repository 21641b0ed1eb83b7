"""Reading a run's data and assigning its rows to workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flower_dsgdam.data.dataset import TargetType
from flower_dsgdam.data.formats.builtin_datasets import DIGITS_POSITIVE, IMAGE_DATASETS
from flower_dsgdam.data.formats.readers import get_builtin_name, list_worker_files, read_path
from flower_dsgdam.data.formats.tensor_reader import Data, read_tensors
from flower_dsgdam.data.local_dataset import LocalDataset, PartitionedSource
from flower_dsgdam.data.partitioning import compute_strata, partition_indices, split_train_test
from flower_dsgdam.data.preprocessing.label_config import LabelConfig
from flower_dsgdam.data.records import IndexArray, RawDataset, Subset
from flower_dsgdam.errors import InputError

DataInput = str | Path | Data
"""One data source."""


@dataclass(frozen=True)
class DataConfig:
    """The data of a run and its partitioning. `RunConfig` validates the values.

    Parameters
    ----------
    data
        One dataset to partition among the workers: a file, a directory of class directories, a
        built-in name, tensors or a Dataset. Or a directory or list with one entry per worker.
    test
        Like `data`, but a single dataset is not partitioned. By default, a stratified 20% of
        `data` is held out.
    label, positive, ignore
        A table's label column; the comma-separated positive labels; the columns to exclude.
    partition, concentration
        How a single dataset is partitioned: `iid`, `label`, or `dirichlet` with `concentration`.
    is_local
        Whether `data` and `test` belong entirely to the only local worker, as in a deployment.
    """

    data: DataInput | list[Data]
    test: DataInput | list[Data] | None = None
    label: str | None = None
    positive: str | None = None
    ignore: tuple[str, ...] = ()
    partition: str = "iid"
    concentration: float = 0.5
    seed: int = 0
    is_local: bool = False


def infer_worker_count(data: DataInput | list[Data]) -> int | None:
    """The worker count that a list or a directory of files implies; otherwise None."""
    inputs = _list_worker_inputs(data)
    return None if inputs is None else len(inputs)


def load_dataset(
    config: DataConfig, workers: Sequence[str], local_workers: Sequence[str], target: TargetType
) -> LocalDataset:
    """Read and validate the data of `local_workers`. A worker gets the same rows in any process."""
    data = config.data
    builtin_name = get_builtin_name(Path(data)) if isinstance(data, str | Path) else None
    test = builtin_name if config.test is None and builtin_name in IMAGE_DATASETS else config.test
    worker_indices = {worker: index for index, worker in enumerate(workers)}
    reader = _Reader(config, target, worker_indices, local_workers)

    def hold_out(records: RawDataset) -> tuple[IndexArray, Subset[Any]]:
        if test is not None:
            return np.arange(len(records)), Subset(records, np.arange(0))
        train_rows, test_rows = split_train_test(compute_strata(records, target), config.seed)
        return train_rows, Subset(records, test_rows)

    test_subsets: Subset[Any] | dict[str, Subset[Any]] | None
    if (worker_records := reader.read_per_worker(data, "the data")) is None:
        records = reader.read(data, "the data")
        train_rows, held_out = hold_out(records)
        sources = [PartitionedSource(records, train_rows, reader.partition(records, train_rows))]
        test_subsets = held_out if len(held_out.rows) else None
    else:
        sources, test_subsets = [], {}
        for worker, records in worker_records.items():
            train_rows, test_subsets[worker] = hold_out(records)
            sources.append(PartitionedSource(records, train_rows, {worker: train_rows}))
    if test is not None:
        test_subsets = reader.read_test(test)

    if builtin_name == "digits" and target == "binary" and not config.positive:
        warning = f"The task is to classify the digit {DIGITS_POSITIVE} against the other nine."
        return LocalDataset(sources, test_subsets, LabelConfig(target, DIGITS_POSITIVE), [warning])
    return LocalDataset(sources, test_subsets, LabelConfig(target, config.positive))


def _list_worker_inputs(data: DataInput | list[Data]) -> Sequence[DataInput] | None:
    if isinstance(data, list):
        return data
    return list_worker_files(Path(data)) if isinstance(data, str | Path) else None


@dataclass(frozen=True)
class _Reader:
    """Reads and partitions data for the local workers."""

    config: DataConfig
    target: TargetType
    worker_indices: dict[str, int]
    local_workers: Sequence[str]

    def read(
        self, data: DataInput | list[Data], source_name: str, is_test: bool = False
    ) -> RawDataset:
        assert not isinstance(data, list)
        if isinstance(data, str | Path):
            label, ignore = self.config.label, self.config.ignore
            records = read_path(Path(data), label=label, ignore=ignore, is_test=is_test)
        else:
            records = read_tensors(data, self.target, source_name)
        if not len(records):
            raise InputError(f"There are no rows in {records.source_name}; add at least one.")
        return records

    def read_per_worker(
        self, data: DataInput | list[Data], source_name: str, is_test: bool = False
    ) -> dict[str, RawDataset] | None:
        """The records of each local worker, or None if `data` is one dataset for all workers."""
        inputs = _list_worker_inputs(data)
        indices = self.worker_indices
        if self.config.is_local:
            (worker,) = self.local_workers
            indices = {worker: 0}
            if inputs is None:
                return {worker: self.read(data, source_name, is_test)}
        if inputs is None:
            return None
        if len(inputs) != len(indices):
            container, entry = ("The list", "item") if isinstance(data, list) else (data, "file")
            raise InputError(
                f"{container} has {len(inputs):,} {entry}s for {len(indices):,} workers; "
                f"provide one {entry} per worker, or change the number of workers."
            )
        return {
            worker: self.read(inputs[indices[worker]], f"{source_name} of worker {worker}", is_test)
            for worker in self.local_workers
        }

    def read_test(self, data: DataInput | list[Data]) -> Subset[Any] | dict[str, Subset[Any]]:
        """One test set for all workers, or one for each local worker."""
        if (worker_records := self.read_per_worker(data, "the test data", is_test=True)) is None:
            return Subset.from_all_rows(self.read(data, "the test data", is_test=True))
        return {worker: Subset.from_all_rows(records) for worker, records in worker_records.items()}

    def partition(self, records: RawDataset, train_rows: IndexArray) -> dict[str, IndexArray]:
        """Each local worker's shard of `train_rows`."""
        config, worker_count = self.config, len(self.worker_indices)
        if worker_count > len(train_rows):
            raise InputError(
                f"There are more workers ({worker_count:,}) than training rows in "
                f"{records.source_name} ({len(train_rows):,}); use fewer workers or more data."
            )
        strata = compute_strata(records, self.target)[train_rows]
        shards = partition_indices(
            strata, worker_count, config.partition, config.concentration, config.seed
        )
        return {
            worker: train_rows[shards[self.worker_indices[worker]]] for worker in self.local_workers
        }
