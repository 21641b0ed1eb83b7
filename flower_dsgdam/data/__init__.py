"""The data pipeline: `load_dataset`, then `LocalDataset.fit_encoding`, then `encode`."""

from flower_dsgdam.data.dataset import DenseDataset, EncodedDataset, Shards
from flower_dsgdam.data.formats.builtin_datasets import BUILTIN_DATASETS
from flower_dsgdam.data.formats.tensor_reader import Data
from flower_dsgdam.data.loading import DataConfig, infer_worker_count, load_dataset
from flower_dsgdam.data.local_dataset import LocalDataset
from flower_dsgdam.data.preprocessing.encoding import Encoding
from flower_dsgdam.data.preprocessing.matrices import SparseDataset

__all__ = [
    "BUILTIN_DATASETS",
    "Data",
    "DataConfig",
    "DenseDataset",
    "EncodedDataset",
    "Encoding",
    "LocalDataset",
    "Shards",
    "SparseDataset",
    "infer_worker_count",
    "load_dataset",
]
