"""The global schema of a table: columns are matched by name, and are numeric or one-hot."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np

from flower_dsgdam.data.formats.table.column_types import MIN_CATEGORY_COUNT, ColumnType
from flower_dsgdam.data.formats.table.records import TableRecords, TableSummary
from flower_dsgdam.data.preprocessing.matrices import MatrixSchema
from flower_dsgdam.data.records import MAX_FEATURES, Subset
from flower_dsgdam.errors import InputError, format_quoted_list, format_suggestion
from flower_dsgdam.schema import Schema, stored_as

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Feature(Schema):
    """A number with an optional missing-value indicator, or one-hot encoded `categories`."""

    name: Annotated[str, stored_as("name")]
    categories: Annotated[tuple[str, ...] | None, stored_as("categories")] = None
    has_missing_indicator: Annotated[bool, stored_as("marks_blanks")] = False

    @property
    def input_count(self) -> int:
        return 1 + self.has_missing_indicator if self.categories is None else len(self.categories)

    @cached_property
    def category_offsets(self) -> dict[str, int]:
        """The input offset of each category. Rare and unseen categories encode as all zeros."""
        return {category: offset for offset, category in enumerate(self.categories or ())}


class TableSchema(MatrixSchema):
    """The features, sorted by name."""

    summary_type = TableSummary

    features: Annotated[tuple[Feature, ...], stored_as("features")]

    @classmethod
    def merge(cls, summaries: Mapping[str, TableSummary]) -> tuple[Self, list[str]]:
        names = {name for summary in summaries.values() for name in summary.columns}
        ignored = [item for table in summaries.values() for item in table.ignored_columns.items()]
        ignored_names = {name for name, _ in ignored}
        existing_names = names | {name for name, exists in ignored if exists}
        if unknown_names := sorted(ignored_names - existing_names):
            raise InputError(
                f"No file has a column '{unknown_names[0]}' to ignore; "
                f"{format_suggestion(unknown_names[0], names)}"
            )
        features, excluded_by_reason = [], dict[str, list[str]]()
        for name in sorted(names - ignored_names):
            result = _merge_column_summaries(name, summaries)
            if isinstance(result, Feature):
                features.append(result)
            else:
                excluded_by_reason.setdefault(result, []).append(name)
        warnings = [
            f"Excluded columns ({reason}): {format_quoted_list(excluded_names)}."
            for reason, excluded_names in excluded_by_reason.items()
        ]
        if not features:
            raise InputError(
                "No feature column remains; add rows, or numeric or categorical columns. "
                + " ".join(warnings)
            )
        schema = cls(features=tuple(features))
        if schema.shape[0] > MAX_FEATURES:
            raise InputError(
                f"The columns encode to {schema.shape[0]:,} inputs, above the limit of "
                f"{MAX_FEATURES:,}; exclude those with the most categories with --ignore."
            )
        return schema, warnings

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(feature.input_count for feature in self.features),)

    def estimate_values_per_row(self, records: TableRecords) -> float:
        return len(self.features)

    def build_matrix(self, subset: Subset[TableRecords]) -> "csr_array":
        from scipy.sparse import csr_array

        records, rows = subset
        values, input_indices, start = [], [], 0
        for feature in self.features:
            if (column := records.columns.get(feature.name)) is None:
                raise InputError(
                    f"{records.source_name} has no column '{feature.name}', which the model "
                    "requires; add it, or rename the corresponding column."
                )
            if feature.categories is None:
                if (is_non_numeric := column.is_non_numeric[rows]).any():
                    invalid_row = int(rows[is_non_numeric.argmax()])
                    raise column.make_non_numeric_error(invalid_row, records.format_location)
                numbers = column.numbers[rows]
                values += [numbers, np.isnan(numbers)][: feature.input_count]
                input_indices += [
                    np.full(len(rows), start + offset) for offset in range(feature.input_count)
                ]
            else:
                keys, codes = column.factorize(rows)
                offsets = np.array([feature.category_offsets.get(key, -1) for key in keys])[codes]
                values.append(offsets >= 0)
                input_indices.append(start + offsets)
            start += feature.input_count
        data = np.stack(values, axis=1, dtype=np.float64)
        is_nonzero = data != 0
        indices = np.stack(input_indices, axis=1)[is_nonzero]
        indptr = np.concatenate([[0], is_nonzero.sum(axis=1).cumsum()])
        return csr_array((data[is_nonzero], indices, indptr), shape=(len(rows), start))


def _merge_column_summaries(name: str, summaries: Mapping[str, TableSummary]) -> Feature | str:
    """The feature for the column `name`, or the reason to exclude it."""
    columns = {
        worker: summary.columns[name]
        for worker, summary in summaries.items()
        if name in summary.columns
    }
    first_worker_by_type = {
        column.column_type: worker for worker, column in reversed(columns.items())
    }
    if worker := first_worker_by_type.get(ColumnType.PRIVATE):
        location = f" at {worker}" if len(first_worker_by_type) > 1 else ""
        return f"{columns[worker].private_content}{location}"

    numeric_worker = first_worker_by_type.get(ColumnType.NUMERIC)
    categorical_worker = first_worker_by_type.get(ColumnType.CATEGORICAL)
    text_worker = first_worker_by_type.get(ColumnType.TEXT)
    categories = {key for column in columns.values() for key in column.categories or ()}
    # A worker that has only 0, 1 and 2 of the scale 0, 1, 2, 3+ infers a numeric column.
    is_ordinal = any(map(str.isdecimal, categories)) and all(
        column.has_low_cardinality is not False for column in columns.values()
    )
    if numeric_worker and not is_ordinal:
        if worker := categorical_worker or text_worker:
            raise InputError(
                f"The column '{name}' is numeric at {numeric_worker} but non-numeric at {worker}; "
                "use the same type in every file, or exclude it with --ignore."
            )
        has_missing_values = any(column.has_missing_values for column in columns.values())
        feature = Feature(name=name, has_missing_indicator=has_missing_values)
    elif categories - {""}:
        feature = Feature(name=name, categories=tuple(sorted(categories)))
    elif text_worker:
        return "identifiers or free text"
    elif categorical_worker:
        return f"no category occurs {MIN_CATEGORY_COUNT} times at any worker"
    else:
        return "empty"

    if missing_at := next((worker for worker in summaries if worker not in columns), None):
        present_at = next(iter(columns))
        extra_names = sorted(summaries[missing_at].columns.keys() - summaries[present_at].columns)
        hint = f", which has {format_quoted_list(extra_names)} instead" if extra_names else ""
        raise InputError(
            f"The column '{name}' exists at {present_at} but not at {missing_at}{hint}; "
            "use the same name in every file (it may be empty), or exclude it with --ignore."
        )
    return feature
