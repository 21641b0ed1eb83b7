"""Built-in datasets, which are bundled or downloaded once into a cache."""

import os
import shutil
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import numpy as np

from flower_dsgdam.atomic_files import atomic_replace, make_write_error
from flower_dsgdam.data.formats.image_files import make_image_records
from flower_dsgdam.data.formats.libsvm import LibsvmRecords, read_libsvm
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.records import RawDataset
from flower_dsgdam.errors import InputError

LIBSVM_BASE_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"
DOWNLOAD_TIMEOUT = 30

DIGITS_POSITIVE = "8"
"""The digit that is hardest to separate linearly from the others."""


@dataclass(frozen=True)
class LibsvmDatasetSpec:
    """A LIBSVM file. Copies differ in formatting, so it is verified by counts, not a hash."""

    file_name: str
    row_count: int
    feature_count: int
    positive_count: int

    def read(self, path: Path) -> LibsvmRecords:
        """Read and verify a copy of this file."""
        records = read_libsvm(path)
        assert records.labels is not None
        positive_count = int((records.labels.to_numbers(records.source_name) > 0).sum())
        actual = (len(records), records.values.shape[1] - 1, positive_count)
        if actual != (expected := (self.row_count, self.feature_count, self.positive_count)):
            raise InputError(
                f"{path} has (rows, features, positives) {actual}, expected {expected}; "
                "delete it, and it will be downloaded again."
            )
        return records


LIBSVM_DATASETS = {
    "a9a": LibsvmDatasetSpec("a9a", 32_561, 123, 7_841),
    "a9a.t": LibsvmDatasetSpec("a9a.t", 16_281, 122, 3_846),
    "w8a": LibsvmDatasetSpec("w8a", 49_749, 300, 1_479),
    "ijcnn1": LibsvmDatasetSpec("ijcnn1.bz2", 49_990, 22, 4_853),
}
IMAGE_DATASETS = ("cifar10", "fashion-mnist")
BUILTIN_DATASETS = ("digits", *LIBSVM_DATASETS, *IMAGE_DATASETS)


def get_cache_directory() -> Path:
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DSGDAM_CACHE") or cache_root / "flower_dsgdam")


def load_builtin_dataset(name: str, is_test: bool = False) -> RawDataset:
    """Load a built-in dataset. `is_test` selects the test split of an image dataset."""
    if name == "digits":
        return _read_digits()
    if name in IMAGE_DATASETS:
        return _read_image_dataset(name, is_test)
    spec = LIBSVM_DATASETS[name]
    path = get_cache_directory() / spec.file_name
    if not path.exists():
        url = f"{os.environ.get('DSGDAM_LIBSVM_URL', LIBSVM_BASE_URL).rstrip('/')}/{spec.file_name}"
        with _make_temporary_directory(path.parent) as temporary_directory:
            download_path = Path(temporary_directory, spec.file_name)
            _download_file(url, download_path, path)
            try:
                spec.read(download_path)
            except (InputError, OSError) as error:
                raise InputError(
                    f"The download from {url} is not a complete copy of {name}; "
                    f"try again, or put a valid copy at {path}."
                ) from error
            _copy_to_cache(download_path, path)
    return spec.read(path)


def _read_digits() -> LibsvmRecords:
    from scipy.sparse import csr_array
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    one_based = np.pad(pixels, ((0, 0), (1, 0)))
    return LibsvmRecords("digits", Labels.from_numbers(digits), csr_array(one_based))


def _read_image_dataset(name: str, is_test: bool) -> RawDataset:
    """Use torchvision's URLs and checksums, but not its download, which is not atomic."""
    from torchvision.datasets import CIFAR10, FashionMNIST
    from torchvision.datasets.utils import check_integrity, extract_archive

    directory = get_cache_directory() / name
    if name == "cifar10":
        dataset_class, subdirectory = CIFAR10, "."
        archives = [(CIFAR10.url, CIFAR10.filename, CIFAR10.tgz_md5)]
    else:
        dataset_class, subdirectory = FashionMNIST, "FashionMNIST/raw"
        archives = [
            (FashionMNIST.mirrors[0] + file, file, md5) for file, md5 in dataset_class.resources
        ]
    # Extracting on every load takes 1-2 s, and no process reads another's partial files.
    with _make_temporary_directory(directory) as temporary_directory:
        for url, file, md5 in archives:
            if not (path := directory / file).exists():
                _download_file(url, download_path := Path(temporary_directory, file), path)
                if not check_integrity(download_path, md5):
                    raise InputError(
                        f"The download from {url} has the wrong checksum; "
                        f"try again, or put a valid copy at {path}."
                    )
                _copy_to_cache(download_path, path)
        # A user-supplied archive may be repacked, so only its extracted files are verified.
        try:
            Path(temporary_directory, subdirectory).mkdir(parents=True, exist_ok=True)
            for _, file, _ in archives:
                extract_archive(directory / file, Path(temporary_directory, subdirectory))
            dataset = dataset_class(temporary_directory, train=not is_test)
        except (OSError, EOFError, zlib.error, TarError, RuntimeError, AssertionError) as error:
            raise InputError(
                f"Cannot extract the files in {directory} ({error}); "
                "delete them, and they will be downloaded again."
            ) from error
    labels = Labels(list(dataset.classes), np.asarray(dataset.targets, np.int64))
    return make_image_records(np.asarray(dataset.data), labels, name)


def _make_temporary_directory(directory: Path) -> TemporaryDirectory[str]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(prefix="dsgdam-")
    except OSError as error:
        raise make_write_error(directory, error) from error


def _download_file(url: str, download_path: Path, cache_path: Path) -> None:
    try:
        with urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response, download_path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"Cannot download {url} ({getattr(error, 'reason', error)}); "
            f"download it manually and put it at {cache_path}."
        ) from error


def _copy_to_cache(download_path: Path, cache_path: Path) -> None:
    with atomic_replace(cache_path) as temporary_path:
        shutil.copyfile(download_path, temporary_path)
