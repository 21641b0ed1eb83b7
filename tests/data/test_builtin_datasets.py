import bz2
import gzip
import hashlib
import pickle
import struct
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest

from flower_dsgdam.data.formats import builtin_datasets
from flower_dsgdam.errors import InputError

LIBSVM_CONTENT = b"+1 1:1 3:2\n-1 2:1\n" * 10


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a loopback HTTP server for the directory `served`, which mocks the publishers."""
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DSGDAM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("DSGDAM_LIBSVM_URL", url)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


@pytest.fixture
def small_ijcnn1(server_url, monkeypatch):
    monkeypatch.setitem(
        builtin_datasets.LIBSVM_DATASETS,
        "ijcnn1",
        builtin_datasets.LibsvmDatasetSpec("ijcnn1.bz2", 20, 3, 10),
    )


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_digits_is_one_vs_rest_or_ten_classes(prepare_data):
    binary = prepare_data("digits", workers=4)
    assert binary.encoding.classes == ("not 8", "8")
    assert binary.get_train_batch()[1].double().mean() == pytest.approx(0.1, abs=0.01)
    assert "digit 8" in binary.warning_text
    assert prepare_data("digits", target="class").encoding.classes == tuple("0123456789")


@pytest.mark.usefixtures("small_ijcnn1")
def test_download_is_cached(write_file, prepare_data, tmp_path):
    served_path = write_file("served/ijcnn1.bz2", bz2.compress(LIBSVM_CONTENT))
    assert prepare_data("ijcnn1").encoding.shape == (3,)
    served_path.unlink()
    assert len(prepare_data("ijcnn1").shards.train) == 16
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["ijcnn1.bz2"]


@pytest.mark.usefixtures("small_ijcnn1")
@pytest.mark.parametrize(
    "content",
    [None, b"<html>", bz2.compress(LIBSVM_CONTENT)[:-9], bz2.compress(LIBSVM_CONTENT[:-7])],
)
def test_failed_download_leaves_no_file_and_names_cache_path(
    write_file, prepare_data, tmp_path, content
):
    if content:
        write_file("served/ijcnn1.bz2", content)
    with pytest.raises(InputError, match=r"http://127.*put .* at .*cache/ijcnn1\.bz2"):
        prepare_data("ijcnn1")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.usefixtures("small_ijcnn1")
def test_invalid_cached_file_is_rejected(write_file, prepare_data):
    write_file("cache/ijcnn1.bz2", bz2.compress(LIBSVM_CONTENT * 2))
    with pytest.raises(InputError, match="delete it"):
        prepare_data("ijcnn1")


@pytest.mark.usefixtures("server_url")
def test_local_file_takes_precedence_over_builtin_name(write_file, prepare_data):
    write_file("a9a", LIBSVM_CONTENT)
    assert prepare_data("a9a").encoding.shape == (3,)


@pytest.mark.parametrize("name", builtin_datasets.LIBSVM_DATASETS)
def test_dataset_specs_match_real_files(real_data, name):
    spec = builtin_datasets.LIBSVM_DATASETS[name]
    assert len(spec.read(real_data / spec.file_name)) == spec.row_count


def test_fashion_mnist_uses_official_test_split(server_url, write_file, prepare_data, monkeypatch):
    from torchvision.datasets import FashionMNIST

    resources = []
    for split, row_count in [("train", 20), ("t10k", 10)]:
        images = struct.pack(">4I", 0x803, row_count, 4, 4) + bytes(range(16)) * row_count
        labels = struct.pack(">2I", 0x801, row_count) + bytes([0, 9] * (row_count // 2))
        for file_type, content in [("images-idx3", images), ("labels-idx1", labels)]:
            path = write_file(f"served/{split}-{file_type}-ubyte.gz", gzip.compress(content))
            resources.append((path.name, compute_md5(path)))
    monkeypatch.setattr(FashionMNIST, "mirrors", [server_url])
    monkeypatch.setattr(FashionMNIST, "resources", resources)

    valid_content = path.read_bytes()
    path.write_bytes(valid_content[:-1])
    with pytest.raises(InputError, match="wrong checksum"):
        prepare_data("fashion-mnist", target="class")
    path.write_bytes(valid_content)
    prepared = prepare_data("fashion-mnist", target="class")
    assert prepared.encoding.classes == ("Ankle boot", "T-shirt/top")
    assert (len(prepared.shards.train), prepared.get_test_batch()[0].shape) == (20, (10, 1, 4, 4))

    write_file(f"cache/fashion-mnist/{path.name}", valid_content[:-9])
    with pytest.raises(InputError, match="Cannot extract"):
        prepare_data("fashion-mnist", target="class")


def test_cifar10_uses_official_test_split(
    server_url, write_file, prepare_data, monkeypatch, tmp_path
):
    from torchvision.datasets import CIFAR10

    def write_batch(name, content):
        return compute_md5(write_file(f"{CIFAR10.base_folder}/{name}", pickle.dumps(content)))

    for split, row_count in [("train", 6), ("test", 2)]:
        content = {
            "data": np.zeros((row_count, 3072), np.uint8),
            "labels": [0, 1] * (row_count // 2),
        }
        monkeypatch.setattr(CIFAR10, f"{split}_list", [[split, write_batch(split, content)]])
    monkeypatch.setitem(
        CIFAR10.meta, "md5", write_batch("batches.meta", {"label_names": ["cat", "dog"]})
    )
    with tarfile.open(path := tmp_path / "served" / CIFAR10.filename, "w:gz") as archive:
        archive.add(CIFAR10.base_folder)
    monkeypatch.setattr(CIFAR10, "url", server_url + CIFAR10.filename)
    monkeypatch.setattr(CIFAR10, "tgz_md5", compute_md5(path))

    prepared = prepare_data("cifar10", target="class")
    assert prepared.encoding.classes == ("cat", "dog")
    assert (len(prepared.shards.train), prepared.get_test_batch()[0].shape) == (6, (2, 3, 32, 32))
