import csv
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from flower_dsgdam.data import (
    DataConfig,
    Encoding,
    LocalDataset,
    Shards,
    infer_worker_count,
    load_dataset,
)
from flower_dsgdam.distributed.reduction import ReductionPayload
from flower_dsgdam.topology import make_topology
from tests.support.thread_group import run_ranks


@dataclass
class PreparedData:
    dataset: LocalDataset
    encoding: Encoding
    shards: Shards
    sent_payloads: list[ReductionPayload]

    def get_train_batch(self, worker=None):
        index_range = self.shards.train_ranges[worker] if worker else range(len(self.shards.train))
        return self.shards.train.get_batch(torch.arange(index_range.start, index_range.stop))

    def get_test_batch(self):
        return self.shards.test.get_batch(torch.arange(len(self.shards.test)))

    @property
    def warning_text(self):
        return " ".join(self.dataset.warnings + self.encoding.warnings)

    @property
    def sent_text(self):
        return json.dumps([payload.objects for payload in self.sent_payloads], ensure_ascii=False)


def _fit_and_encode(config, names, target, standardize, dtype, placement):
    """Return a future for each rank. `placement` lists the workers of each rank."""
    datasets = [load_dataset(config, names, workers, target) for workers in placement]

    def run(group):
        dataset = datasets[group.rank]
        fitted = dataset.fit_encoding(group, standardize=standardize)
        encoding = Encoding.from_json(fitted.to_json())
        shards = dataset.encode(encoding, device=torch.device("cpu"), dtype=dtype)
        return PreparedData(dataset, encoding, shards, group.sent_payloads)

    return run_ranks(make_topology("line", names), placement, run)


def _make_config(data, train_on_all_rows=False, **options):
    if train_on_all_rows:
        # No rows are held out when there is explicit test data.
        options["test"] = data
    return DataConfig(data, **options)


def _make_worker_names(data, workers):
    return [f"w{index}" for index in range(workers or infer_worker_count(data) or 1)]


@pytest.fixture
def prepare_data():
    """Load the data, fit the encoding and encode, with all workers in one process."""

    def run(data, workers=None, target="binary", standardize=True, dtype=torch.float64, **options):
        names = _make_worker_names(data, workers)
        config = _make_config(data, **options)
        return _fit_and_encode(config, names, target, standardize, dtype, [names])[0].result()

    return run


@pytest.fixture
def prepare_peer_data():
    """Like `prepare_data`, with one thread per worker. Returns a future per worker."""

    def run(data, workers=None, target="binary", **options):
        names = _make_worker_names(data, workers)
        config, placement = _make_config(data, **options), [[name] for name in names]
        futures = _fit_and_encode(config, names, target, True, torch.float64, placement)
        return dict(zip(names, futures, strict=True))

    return run


@pytest.fixture
def write_file(tmp_path):
    """Write text, bytes, or a CSV table from a dict of columns."""

    def run(name, content, delimiter=","):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
                writer.writerows([content, *zip(*content.values(), strict=True)])
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return run


@pytest.fixture
def make_table():
    """Build a small table as a dict of columns."""

    def make(row_count=60, seed=0):
        rng = np.random.default_rng(seed)
        return {
            "age": rng.integers(20, 90, row_count).tolist(),
            "income": [f"{value:.2f}" for value in rng.uniform(1000, 90000, row_count)],
            "city": [["Zürich", "São Paulo", "Oslo"][row % 3] for row in range(row_count)],
            "label": ["yes" if row % 4 == 0 else "no" for row in range(row_count)],
        }

    return make
