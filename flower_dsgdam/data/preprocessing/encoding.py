"""The mapping from records to a model's inputs and targets, which is stored with the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from flower_dsgdam.data.dataset import EncodedDataset
from flower_dsgdam.data.formats.images import ImageSchema
from flower_dsgdam.data.formats.libsvm import LibsvmSchema
from flower_dsgdam.data.formats.readers import read_path
from flower_dsgdam.data.formats.table.schema import TableSchema
from flower_dsgdam.data.formats.tensors import TensorSchema
from flower_dsgdam.data.preprocessing.labels import LabelEncoder
from flower_dsgdam.data.preprocessing.scaling import Standardizer
from flower_dsgdam.data.records import DataFormat, FeatureSchema, RawDataset, Subset
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import Schema, stored_as

SCHEMA_TYPES: dict[DataFormat, type[FeatureSchema]] = {
    DataFormat.LIBSVM: LibsvmSchema,
    DataFormat.TABLE: TableSchema,
    DataFormat.IMAGES: ImageSchema,
    DataFormat.TENSORS: TensorSchema,
}


class _StoredEncoding(Schema):
    version: Annotated[Literal[1], stored_as("version")]
    data_format: Annotated[DataFormat, stored_as("kind")]
    feature_schema: Annotated[dict[str, Any], stored_as("layout")]
    """The stored form of a `SCHEMA_TYPES[data_format]`."""
    scaling: Annotated[Standardizer, stored_as("scaling")]
    label_encoder: Annotated[LabelEncoder | None, stored_as("labeling")]
    warnings: Annotated[list[str], stored_as("remarks")]


@dataclass(frozen=True, eq=False)
class Encoding:
    """Fitted once per run, and identical on every worker."""

    data_format: DataFormat
    feature_schema: FeatureSchema
    scaling: Standardizer
    label_encoder: LabelEncoder | None
    warnings: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input row."""
        return self.feature_schema.shape

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The label of each class index; None for a continuous target or unlabeled tensors."""
        return self.label_encoder.class_names if self.label_encoder else None

    def to_json(self) -> str:
        """Serialize losslessly. Checkpoints store a digest of this text, so it must not change."""
        stored = _StoredEncoding(
            version=1,
            data_format=self.data_format,
            feature_schema=self.feature_schema.to_stored(),
            scaling=self.scaling,
            label_encoder=self.label_encoder,
            warnings=self.warnings,
        )
        return json.dumps(stored.to_stored(), separators=(",", ":"), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The inverse of `to_json`."""
        try:
            stored = _StoredEncoding.from_stored(json.loads(text))
            schema = SCHEMA_TYPES[stored.data_format].from_stored(stored.feature_schema)
        except (ValueError, TypeError) as error:
            raise InputError(
                "The stored feature encoding is corrupt or from another version; "
                "use the version that wrote it, or train again."
            ) from error
        return cls(
            stored.data_format, schema, stored.scaling, stored.label_encoder, stored.warnings
        )

    def read(self, path: Path, *, dtype: torch.dtype = torch.float32) -> EncodedDataset:
        """Encode every row of a new file, in order. Labels are not read; the targets are zeros."""
        if self.data_format is DataFormat.TENSORS:
            raise InputError(
                f"This model was trained on tensors, so it cannot encode the file {path}; "
                "load the model in Python and call it on tensors."
            )
        schema = self.feature_schema
        features = schema.features if isinstance(schema, TableSchema) else ()
        columns = {feature.name for feature in features}
        records = read_path(path, selected_columns=columns, is_test=True)
        self._check_format(records)
        targets = torch.zeros(len(records), dtype=torch.int64 if self.label_encoder else dtype)
        return schema.encode([Subset.from_all_rows(records)], targets, self.scaling, dtype)

    def encode(
        self, subsets: Sequence[Subset[Any]], device: torch.device, dtype: torch.dtype
    ) -> EncodedDataset:
        """Encode and concatenate the inputs and targets of `subsets`."""
        targets = torch.from_numpy(np.concatenate(list(map(self._encode_targets, subsets))))
        targets = targets.to(device, torch.int64 if self.label_encoder else dtype)
        return self.feature_schema.encode(subsets, targets, self.scaling, dtype)

    def _encode_targets(self, subset: Subset[RawDataset]) -> NDArray[Any]:
        records, rows = subset
        self._check_format(records)
        if records.labels is None:
            return np.zeros(len(rows))
        if self.label_encoder:
            return self.label_encoder.encode(records.labels, rows, records.source_name)
        return records.labels.to_numbers(records.source_name)[rows]

    def _check_format(self, records: RawDataset) -> None:
        if records.data_format is not self.data_format:
            raise InputError(
                f"The format of {records.source_name} is '{records.data_format}', but that of the "
                f"training data is '{self.data_format}'; use the same format."
            )
