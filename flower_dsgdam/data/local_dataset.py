"""The data of one process, and the collective fitting of the encoding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
import torch

from flower_dsgdam.data.dataset import Shards
from flower_dsgdam.data.formats.tensors import TensorRecords
from flower_dsgdam.data.preprocessing.encoding import SCHEMA_TYPES, Encoding
from flower_dsgdam.data.preprocessing.label_config import LabelConfig, LabelSummary
from flower_dsgdam.data.preprocessing.labels import LabelEncoder
from flower_dsgdam.data.preprocessing.scaling import FloatArray, Moments, Standardizer
from flower_dsgdam.data.records import (
    DataFormat,
    FeatureSchema,
    IndexArray,
    RawDataset,
    Subset,
    require_equal,
)
from flower_dsgdam.distributed.group import ReduceOp, WorkerGroup
from flower_dsgdam.schema import Schema, stored_as

MAX_WARNINGS = 30


@dataclass(frozen=True)
class PartitionedSource:
    """One data source, and the training rows of each local worker that uses it."""

    records: RawDataset
    train_rows: IndexArray
    """All training rows of the source, including those of remote workers."""
    shards: dict[str, IndexArray]


class _SourceSummary(Schema):
    """What a process sends about each of its data sources."""

    data_format: Annotated[DataFormat, stored_as("format")]
    features: Annotated[dict[str, Any], stored_as("features")]
    """The stored form of the format's `SchemaSummary`."""
    labels: Annotated[LabelSummary, stored_as("labels")]


class LocalDataset:
    """The validated and split records of the local workers, before encoding."""

    def __init__(
        self,
        sources: Sequence[PartitionedSource],
        test: Subset[Any] | Mapping[str, Subset[Any]] | None,
        label_config: LabelConfig,
        warnings: Sequence[str] = (),
    ) -> None:
        self._label_config = label_config
        self._test = test
        self._shard_sizes = {
            worker: len(rows) for source in sources for worker, rows in source.shards.items()
        }
        self._train: list[Subset[Any]] = []
        self._masked_train: list[Subset[Any]] = []
        self._summaries: dict[str, _SourceSummary] = {}
        source_warnings = []
        for source in sources:
            records, rows = source.records, np.concatenate(list(source.shards.values()))
            self._train.append(Subset(records, rows))
            self._masked_train.append(Subset(records.mask_rare_values(source.train_rows), rows))
            schema_summary = records.summarize_schema(source.train_rows)
            source_warnings += records.get_warnings(schema_summary)
            self._summaries[next(iter(source.shards))] = _SourceSummary(
                data_format=records.data_format,
                features=schema_summary.to_stored(),
                labels=self._summarize_labels(source),
            )
        self.warnings = [*warnings, *source_warnings[:MAX_WARNINGS]]
        if (omitted_count := len(source_warnings) - MAX_WARNINGS) > 0:
            self.warnings.append(f"{omitted_count:,} more data warnings are omitted.")

    def get_schemas(self) -> dict[str, Any]:
        """The JSON summary of each data source that this process sends, by its first worker."""
        return {worker: summary.to_stored() for worker, summary in self._summaries.items()}

    def fit_encoding(self, group: WorkerGroup, *, standardize: bool) -> Encoding:
        """Fit the global encoding in three collectives: schemas, means, then variances."""
        summaries = _parse_summaries(group.all_gather_object(self.get_schemas()).values())
        data_format, schema, warnings = _merge_schemas(summaries)
        target = self._label_config.target
        class_names = self._label_config.merge_class_names(
            {worker: summary.labels for worker, summary in summaries.items()}
        )

        counts, sums, _ = schema.compute_moments(self._masked_train, None)
        class_counts = self._count_classes(class_names)
        totals = _all_reduce_arrays(group, values=counts, sums=sums, classes=class_counts)
        counts, sums, class_counts = totals["values"], totals["sums"], totals["classes"]
        label_encoder = None
        if class_names is not None and data_format is DataFormat.TENSORS and target == "either":
            label_encoder = LabelEncoder.from_names(class_names)
        elif class_names is not None:
            label_encoder, label_warnings = self._label_config.build_encoder(
                class_names, class_counts
            )
            warnings += label_warnings

        center = sums / np.maximum(counts, 1)
        strata = [(1.0, self._masked_train)]
        is_matrix = data_format in (DataFormat.TABLE, DataFormat.LIBSVM)
        if class_names and label_encoder and target == "binary" and is_matrix:
            proportions = label_encoder.compute_proportions(class_names, class_counts)
            strata = self._split_by_class(label_encoder, proportions)
        sums, squares = np.zeros_like(center), np.zeros_like(center)
        for weight, subsets in strata:
            moments = schema.compute_moments(subsets, center)
            sums += moments.sums
            squares += weight * moments.squares
        nonzeros = schema.count_nonzeros(self._masked_train)
        totals = _all_reduce_arrays(group, sums=sums, squares=squares, nonzeros=nonzeros)
        moments = Moments(counts, totals["sums"], totals["squares"])
        scaling = Standardizer.from_moments(center, moments, standardize)
        if len(nonzeros):
            scaling = scaling.downweight_rare_features(totals["nonzeros"], counts)
        return Encoding(data_format, schema, scaling, label_encoder, warnings)

    def encode(self, encoding: Encoding, *, device: torch.device, dtype: torch.dtype) -> Shards:
        """Encode the local rows. `encoding` may have been fitted without this process."""
        train = encoding.encode(self._train, device, dtype)
        train_ranges = _compute_ranges(self._shard_sizes)
        if self._test is None:
            return Shards(train, train_ranges, None, None)
        if isinstance(self._test, Subset):
            return Shards(train, train_ranges, encoding.encode([self._test], device, dtype), None)
        test = encoding.encode(list(self._test.values()), device, dtype)
        test_sizes = {worker: len(subset.rows) for worker, subset in self._test.items()}
        return Shards(train, train_ranges, test, _compute_ranges(test_sizes))

    def _split_by_class(
        self, label_encoder: LabelEncoder, proportions: FloatArray
    ) -> list[tuple[float, list[Subset[Any]]]]:
        """The rows of each of two classes, with row weights ∝ 1/√proportion that average to one.

        AUC weights both classes equally. With unweighted variances, features correlated with a
        rare class would have far more curvature than the others, and force a small step size.
        """
        negatives: list[Subset[Any]] = []
        positives: list[Subset[Any]] = []
        for records, rows in self._masked_train:
            assert records.labels is not None
            is_positive = label_encoder.encode(records.labels, rows, records.source_name) == 1
            negatives.append(Subset(records, rows[~is_positive]))
            positives.append(Subset(records, rows[is_positive]))
        roots = np.sqrt(proportions)
        return list(zip((1 / roots / roots.sum()).tolist(), [negatives, positives], strict=True))

    def _summarize_labels(self, source: PartitionedSource) -> LabelSummary:
        records = source.records
        if isinstance(records, TensorRecords) and not records.encodes_labels:
            count = records.class_count
            return LabelSummary(class_names=None if count is None else list(map(str, range(count))))
        assert records.labels is not None
        return self._label_config.summarize_labels(
            records.labels, source.train_rows, records.source_name
        )

    def _count_classes(self, class_names: list[str] | None) -> IndexArray:
        """The local training row count of each class name and, last, of all other labels."""
        if class_names is None:
            return np.zeros(0, np.int64)
        encoder = LabelEncoder.from_names(class_names, default_class=len(class_names))
        class_indices = [
            encoder.encode(records.labels, rows, records.source_name)
            for records, rows in self._train
            if records.labels is not None
        ]
        return np.bincount(np.concatenate(class_indices), minlength=len(class_names) + 1)


def _parse_summaries(gathered: Iterable[Mapping[str, Any]]) -> dict[str, _SourceSummary]:
    stored = dict(sorted(item for schemas in gathered for item in schemas.items()))
    first = next(iter(stored.values()))
    if all(summary == first for summary in stored.values()):
        # Every peer summarizes a partitioned file, but the simulator does so once. Deduplicating
        # gives both the same messages.
        stored = {"every worker": first}
    return {worker: _SourceSummary.from_stored(summary) for worker, summary in stored.items()}


def _merge_schemas(
    summaries: Mapping[str, _SourceSummary],
) -> tuple[DataFormat, FeatureSchema, list[str]]:
    formats = {worker: summary.data_format for worker, summary in summaries.items()}
    data_format = require_equal(formats, "data format")
    schema_type = SCHEMA_TYPES[data_format]
    schema_summaries = {
        worker: schema_type.summary_type.from_stored(summary.features)
        for worker, summary in summaries.items()
    }
    return data_format, *schema_type.merge(schema_summaries)


def _all_reduce_arrays(group: WorkerGroup, **arrays: np.ndarray) -> dict[str, np.ndarray]:
    reductions = {key: (torch.tensor(array), ReduceOp.SUM) for key, array in arrays.items()}
    return {key: total.numpy() for key, total in group.all_reduce_coalesced(reductions).items()}


def _compute_ranges(sizes: Mapping[str, int]) -> dict[str, range]:
    ends = accumulate(sizes.values())
    return {
        worker: range(end - size, end)
        for (worker, size), end in zip(sizes.items(), ends, strict=True)
    }
