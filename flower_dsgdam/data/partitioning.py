"""The train/test split, and the partitioning of training rows among workers."""

import numpy as np

from flower_dsgdam.data.dataset import TargetType
from flower_dsgdam.data.records import IndexArray, RawDataset

TEST_FRACTION = 0.2
MAX_QUANTILE_BINS = 5


def compute_strata(records: RawDataset, target: TargetType) -> IndexArray:
    """Each row's class, or its quantile bin for a continuous target."""
    labels = records.labels
    if labels is None:
        return np.zeros(len(records), np.int64)
    if not labels.is_continuous(target):
        return labels.codes
    bin_count = min(MAX_QUANTILE_BINS, max(1, len(records) // 10))
    return labels.codes * bin_count // len(labels.values)


def split_train_test(strata: IndexArray, seed: int) -> tuple[IndexArray, IndexArray]:
    """Sorted training and test indices. Every stratum keeps at least one training row."""
    order = _shuffle_within_strata(strata, np.random.default_rng([seed, 0]))
    sizes = np.bincount(strata)
    rank = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    is_test = rank < np.repeat(np.round(TEST_FRACTION * sizes), sizes)
    return np.sort(order[~is_test]), np.sort(order[is_test])


def partition_indices(
    strata: IndexArray, worker_count: int, partition: str, concentration: float, seed: int
) -> list[IndexArray]:
    """Each worker's indices into `strata`. No shard is empty if there are enough rows."""
    rng = np.random.default_rng([seed, 1])
    if partition == "iid":
        return np.array_split(rng.permutation(len(strata)), worker_count)
    order = _shuffle_within_strata(strata, rng)
    if partition == "label":
        return np.array_split(order, worker_count)
    concentrations = np.full(worker_count, concentration)
    assignments = np.concatenate(
        [
            rng.choice(worker_count, size, p=rng.dirichlet(concentrations))
            for size in np.bincount(strata)
            if size
        ]
    )
    _fill_empty_workers(assignments, worker_count, rng)
    sizes = np.bincount(assignments, minlength=worker_count)
    return np.split(order[np.argsort(assignments, kind="stable")], sizes.cumsum()[:-1])


def _shuffle_within_strata(strata: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Indices sorted by stratum. One shared permutation makes it independent of label names."""
    permutation = rng.permutation(len(strata))
    return permutation[np.argsort(strata[permutation], kind="stable")]


def _fill_empty_workers(
    assignments: IndexArray, worker_count: int, rng: np.random.Generator
) -> None:
    """Reassign one row to each empty worker, in place. Every other worker keeps its first row."""
    nonempty_workers, first_rows = np.unique(assignments, return_index=True)
    empty_workers = np.setdiff1d(np.arange(worker_count), nonempty_workers)
    movable_rows = np.delete(np.arange(len(assignments)), first_rows)
    assignments[rng.choice(movable_rows, len(empty_workers), replace=False)] = empty_workers
