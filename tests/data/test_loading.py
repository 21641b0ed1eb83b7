import subprocess
import sys
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from flower_dsgdam.config.options import RunConfig
from flower_dsgdam.data import DataConfig, infer_worker_count, load_dataset
from flower_dsgdam.data.partitioning import partition_indices
from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.errors import InputError
from flower_dsgdam.topology import make_topology

PARTITIONS = get_args(RunConfig.model_fields["partition"].annotation)
INDEXED_DATA = (torch.arange(500.0)[:, None], (torch.arange(500) % 10 == 0).long())


@pytest.mark.parametrize("partition", PARTITIONS)
def test_peer_shard_matches_simulator_shard(
    write_file, make_table, prepare_data, prepare_peer_data, partition
):
    path = write_file("data.csv", make_table(40))
    simulated = prepare_data(path, workers=5, partition=partition, seed=3)
    assert simulated.encoding.shape == (5,)
    for name, future in prepare_peer_data(path, workers=5, partition=partition, seed=3).items():
        peer = future.result()
        assert_close(
            peer.get_train_batch(), simulated.get_train_batch(name), rtol=1e-12, atol=1e-12
        )
        assert_close(peer.get_test_batch(), simulated.get_test_batch(), rtol=1e-12, atol=1e-12)
        assert peer.encoding.warnings == simulated.encoding.warnings
        assert len(peer.sent_payloads) == 3


def test_unequal_workers_fit_pooled_encoding(write_file, prepare_data, prepare_peer_data):
    files = {"a": "1 1:2 3:1\n0 2:4\n1 3:5\n", "b": "0 1:1 2:1\n" * 7, "c": "1 1:9 3:2\n"}
    for name, text in files.items():
        write_file(f"workers/{name}", text)
    write_file("workers/_SUCCESS", "")
    directory = write_file("workers/.DS_Store", b"\0").parent
    pooled = prepare_data(
        write_file("pooled/all", "".join(files.values())).parent, train_on_all_rows=True
    )
    peers = [
        future.result() for future in prepare_peer_data(directory, train_on_all_rows=True).values()
    ]
    assert infer_worker_count(directory) == 3
    assert_close(
        torch.cat([peer.get_train_batch()[0] for peer in peers]), pooled.get_train_batch()[0]
    )
    assert len({peer.encoding.to_json() for peer in peers}) == 1


def test_local_data_split_matches_simulator(write_file, make_table, prepare_data):
    write_file("workers/a.csv", make_table(40))
    path = write_file("workers/b.csv", make_table(60, seed=1))
    simulated = prepare_data(path.parent)
    dataset = load_dataset(DataConfig(path, is_local=True), ["w0", "w1"], ["w1"], "binary")
    shards = dataset.encode(simulated.encoding, device=torch.device("cpu"), dtype=torch.float64)
    assert dataset.get_schemas() == {"w1": simulated.sent_payloads[0].objects["0"]["w1"]}
    assert simulated.shards.test_ranges == {"w0": range(8), "w1": range(8, 20)}
    assert_close(shards.train.get_batch(torch.arange(48)), simulated.get_train_batch("w1"))
    assert_close(shards.test.get_batch(torch.arange(12))[0], simulated.get_test_batch()[0][8:])


def test_default_test_split_is_stratified_20_percent(prepare_data):
    prepared = prepare_data(INDEXED_DATA, workers=7)
    (train, _), (test, labels) = prepared.get_train_batch(), prepared.get_test_batch()
    assert (len(test), labels.sum()) == (100, 10)
    assert sorted(torch.cat([train, test]).view(-1).tolist()) == list(range(500))
    assert prepared.shards.test_ranges is None
    assert not torch.equal(prepare_data(INDEXED_DATA, seed=1).get_test_batch()[0], test)


def test_standardizer_is_fitted_on_training_rows_only(write_file, prepare_data):
    path = write_file("data", "".join(f"{row % 2} 1:{row**3}\n" for row in range(50)))
    inputs, _ = prepare_data(path).get_train_batch()
    assert_close((inputs.mean().item(), inputs.std(correction=0).item()), (0.0, 1.0))


def test_test_data_may_be_per_worker(prepare_data):
    test_data = [tuple(tensor[:size] for tensor in INDEXED_DATA) for size in (3, 5)]
    shards = prepare_data(INDEXED_DATA, workers=2, test=test_data).shards
    assert len(shards.train) == 500
    assert shards.test_ranges == {"w0": range(3), "w1": range(3, 8)}


@given(
    strata=st.lists(st.integers(0, 3), min_size=12, max_size=40),
    workers=st.integers(1, 12),
    partition=st.sampled_from(PARTITIONS),
    concentration=st.sampled_from([1e-9, 0.01, 0.5, 1e6]),
)
def test_partition_is_exact_and_has_no_empty_shard(strata, workers, partition, concentration):
    shards = partition_indices(
        torch.tensor(strata).numpy(), workers, partition, concentration, seed=0
    )
    assert len(shards) == workers
    assert min(map(len, shards)) >= 1
    assert sorted(row for shard in shards for row in shard) == list(range(len(strata)))


def test_partitions_differ_in_skew(prepare_data):
    def compute_positive_fractions(**options):
        prepared = prepare_data(INDEXED_DATA, workers=10, **options)
        return torch.stack(
            [prepared.get_train_batch(f"w{index}")[1].double().mean() for index in range(10)]
        )

    assert compute_positive_fractions(partition="label").tolist() == [0] * 9 + [1]
    uniform, skewed = (
        compute_positive_fractions(partition="dirichlet", concentration=concentration).std()
        for concentration in (100, 0.1)
    )
    assert skewed > 3 * uniform


def test_partitioned_source_sends_one_summary(prepare_data):
    prepared = prepare_data((torch.zeros(20_000, 1), torch.arange(20_000) % 2), workers=10_000)
    assert len(prepared.shards.train_ranges) == 10_000
    assert len(prepared.sent_payloads[0].objects["0"]) == 1


def test_fit_encoding_is_repeatable(write_file, make_table, prepare_data):
    prepared = prepare_data(write_file("data.csv", make_table()))
    refitted = prepared.dataset.fit_encoding(
        InProcessGroup(make_topology("line", 1)), standardize=True
    )
    assert refitted.to_json() == prepared.encoding.to_json()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("absent/file", {}, "no file or directory absent/file"),
        ("digit", {}, "did you mean 'digits'"),
        (INDEXED_DATA, {"workers": 401}, r"more workers \(401\) than training rows"),
        ([INDEXED_DATA] * 2, {"workers": 3}, "2 items for 3 workers"),
    ],
)
def test_invalid_data_config_is_rejected(prepare_data, data, options, message):
    with pytest.raises(InputError, match=message):
        prepare_data(data, **options)


@pytest.mark.parametrize(("option", "value"), [("partition", "dirichelt"), ("concentration", 0)])
def test_run_config_rejects_invalid_partition_options(option, value):
    with pytest.raises(InputError, match=option):
        RunConfig.from_options({option: value})


def test_formats_cannot_be_mixed(write_file, make_table, prepare_data):
    table, libsvm = write_file("workers/a.csv", make_table()), write_file("workers/b", "1 1:1\n")
    with pytest.raises(InputError, match="table at w0 but libsvm at w1"):
        prepare_data(table.parent)
    with pytest.raises(InputError, match="is 'libsvm', but that of the training data is 'table'"):
        prepare_data(table, test=libsvm)


def test_reader_libraries_are_imported_lazily():
    code = "import sys, flower_dsgdam.data; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"sklearn", "scipy", "duckdb", "torchvision", "PIL"}.isdisjoint(loaded)
