import bz2
import gzip

import numpy as np
import pytest
import torch
from sklearn.datasets import load_svmlight_file
from torch.testing import assert_close

from flower_dsgdam.data import DenseDataset, SparseDataset
from flower_dsgdam.data.preprocessing import matrices
from flower_dsgdam.errors import InputError

CONTENT = "+1 1:0.5 3:2\n-1 2:1\n-1\n+1 1:-1 2:3 3:4\n"
VALUES = [[0.5, 0, 2], [0, 1, 0], [0, 0, 0], [-1, 3, 4]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", CONTENT),
        ("compressed.gz", gzip.compress(CONTENT.encode(), mtime=0)),
        ("compressed.bz2", bz2.compress(CONTENT.encode())),
        ("windows.txt", "\ufeff" + CONTENT.replace("\n", "\r\n")),
        (
            "comments",
            "# é\n\n" + CONTENT.replace("\n", " # note\n").replace("-1 2:1", "-1 qid:7 2:1"),
        ),
        ("zero-based", "1 0:0.5 2:2\n0 1:1\n0\n1 0:-1 1:3 2:4"),
    ],
)
def test_file_variants_parse_to_same_rows(write_file, prepare_data, name, content):
    path = write_file(f"workers/{name}", content)
    inputs, targets = prepare_data(
        path.parent, train_on_all_rows=True, standardize=False
    ).get_train_batch()
    assert inputs.tolist() == VALUES
    assert targets.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 2:x", "is not valid LIBSVM"),
        ("1 3:1 2:1", "is not valid LIBSVM"),
        ("2:1 3:1", "is not valid LIBSVM"),
        ("1 2:nan", "not a number"),
        ("1 2:1e200", "not a number"),
        ("nan 2:1", "label that is not finite"),
        ("1 10000000000:1", "above the limit"),
        ("1 2000001:1", "above the limit"),
    ],
)
def test_malformed_line_error_has_line_number(write_file, prepare_data, line, reason):
    with pytest.raises(InputError, match=f"line 7 .*{reason}"):
        prepare_data(write_file("data", f"# title\n\n{CONTENT}{line}\n{CONTENT}"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty", "", "no rows"),
        ("labels", "1\n0\n", "No row has a feature"),
        ("truncated.gz", gzip.compress(CONTENT.encode(), mtime=0)[:-12], "truncated"),
        ("plain.bz2", CONTENT, "Cannot read"),
        ("book.xlsx", CONTENT, "save it as CSV"),
    ],
)
def test_invalid_file_is_rejected(write_file, prepare_data, name, content, message):
    with pytest.raises(InputError, match=message):
        prepare_data(write_file(name, content))


def test_index_zero_in_one_file_makes_all_files_zero_based(write_file, prepare_peer_data):
    write_file("workers/a", "1 0:1 2:1\n1 0:2\n")
    directory = write_file("workers/b", "0 1:5\n0 1:7\n").parent
    peer = prepare_peer_data(directory, train_on_all_rows=True)["w1"].result()
    assert peer.encoding.shape == (3,)
    assert_close(peer.encoding.scaling.mean, np.array([0.75, 3, 0.25]))


def test_inconsistent_index_base_produces_warning(write_file, prepare_data):
    write_file("workers/a", "1 0:1 2:1\n")
    assert (
        "read as zero-based"
        in prepare_data(write_file("workers/b", "0 1:5 3:1\n").parent).warning_text
    )


def test_encoding_reads_unlabeled_rows_with_unseen_features(write_file, prepare_data):
    encoding = prepare_data(
        write_file("data", CONTENT), train_on_all_rows=True, standardize=False
    ).encoding
    dataset = encoding.read(write_file("new", "2:3 9:1\n1 1:4\n"))
    assert dataset.get_batch(torch.arange(2))[0].tolist() == [[0, 3, 0], [4, 0, 0]]
    with pytest.raises(InputError, match="one-based"):
        encoding.read(write_file("shifted", "0:1 2:3\n"))


def test_large_offsets_and_constants_standardize_exactly(write_file, prepare_data):
    lines = [f"{row % 2} 1:{10**9 + (-1) ** row} 2:0.1\n" for row in range(1000)]
    prepared = prepare_data(
        write_file("workers/a", "".join(lines)).parent, train_on_all_rows=True, dtype=torch.float32
    )
    assert prepared.get_train_batch()[0][:2].tolist() == [[1, 0], [-1, 0]]
    new_dataset = prepared.encoding.read(write_file("new", "1:1000000003 2:55\n"))
    assert new_dataset.get_batch(torch.tensor([0]))[0].tolist() == [[3, 0]]


def test_sparse_rows_equal_dense_rows(write_file, prepare_data, monkeypatch):
    rng = np.random.default_rng(0)
    lines = [
        f"{row % 2} 1:{10**9 + row % 3} {rng.integers(2, 90)}:{rng.normal()}\n"
        for row in range(600)
    ]
    path = write_file("data", "".join(lines))
    dense = prepare_data(path, dtype=torch.float32).shards.train
    monkeypatch.setattr(matrices, "ALWAYS_DENSE_ELEMENTS", 0)
    sparse = prepare_data(path, dtype=torch.float32).shards.train
    assert (type(dense), type(sparse)) == (DenseDataset, SparseDataset)

    indices = torch.tensor([[5, 0, 5], [479, 7, 300]])
    assert_close(sparse.get_batch(indices), dense.get_batch(indices))
    row, column, value = sparse.get_entries(indices.view(-1))
    weights = torch.linspace(-1, 1, len(sparse.shift))
    scores = torch.zeros(6).index_add(0, row, value * weights[column]) - sparse.shift @ weights
    assert_close(scores, dense.get_batch(indices.view(-1))[0] @ weights)


def test_high_dimensional_file_is_stored_sparse(write_file, prepare_data):
    lines = [f"{row % 2} {row + 1}:1 50000:{row % 7 + 1}\n" for row in range(2000)]
    dataset = prepare_data(write_file("wide", "".join(lines)), train_on_all_rows=True).shards.train
    assert len(dataset.shift) == 50_000
    assert len(dataset.values) == 4000


def test_a9a_is_dense_and_standardized_with_training_statistics(real_data, prepare_data):
    prepared = prepare_data(real_data / "a9a", workers=10, test=real_data / "a9a.t")
    train, signs = load_svmlight_file(real_data / "a9a")
    test, labels = load_svmlight_file(real_data / "a9a.t", n_features=123)
    train = train.toarray()
    inputs, targets = prepared.get_test_batch()
    assert isinstance(prepared.shards.train, DenseDataset)
    weights = np.where(signs > 0, np.mean(signs > 0), np.mean(signs < 0)) ** -0.5
    std = np.average((train - train.mean(0)) ** 2, 0, weights) ** 0.5
    assert_close(inputs.numpy(), (test.toarray() - train.mean(0)) / std)
    assert targets.tolist() == (labels > 0).tolist()


@pytest.mark.parametrize(
    ("feature_count", "expected_variance"), [(1000, 1), (1500, 4 / (4 + 10 * 0.98))]
)
def test_rare_features_are_downweighted_only_in_high_dimension(
    write_file, prepare_peer_data, feature_count, expected_variance
):
    lines = [f"{row % 2} 1:{row + 1} {feature_count}:{int(row < 2)}\n" for row in range(100)]
    write_file("workers/a", "".join(lines))
    peer = prepare_peer_data(
        write_file("workers/b", "".join(lines)).parent, train_on_all_rows=True
    )["w1"].result()
    variances = peer.get_train_batch()[0].var(0, correction=0)
    assert variances[[0, -1]].tolist() == pytest.approx([1, expected_variance])
