"""The rows of one table, and the summary of its columns."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from flower_dsgdam.data.formats.table.column import Column
from flower_dsgdam.data.formats.table.column_types import (
    MIN_CATEGORY_COUNT,
    ColumnSummary,
    ColumnType,
    infer_column_type,
)
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.records import DataFormat, IndexArray, RawDataset, SchemaSummary
from flower_dsgdam.errors import format_quoted_list
from flower_dsgdam.schema import stored_as

MIXED_COLUMN_FRACTION = 0.25
"""A string column with a larger fraction of numbers may have been intended as numeric."""


class TableSummary(SchemaSummary):
    columns: Annotated[dict[str, ColumnSummary], stored_as("columns")]
    ignored_columns: Annotated[dict[str, bool], stored_as("ignored")]


@dataclass(eq=False)
class TableRecords(RawDataset):
    """The columns of a file by normalized name, without the label column."""

    data_format = DataFormat.TABLE
    source_name: str
    labels: Labels | None
    columns: dict[str, Column]
    line_numbers: IndexArray
    """The one-based location of each row in the file."""
    location_unit: str
    ignored_columns: dict[str, bool]
    """Each name in the `ignore` option, and whether this file has that column."""
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.line_numbers)

    def format_location(self, row: int) -> str:
        return f"{self.source_name}, {self.location_unit} {self.line_numbers[row]}"

    def summarize_schema(self, rows: IndexArray) -> TableSummary:
        columns = {
            name: infer_column_type(column, rows, self.format_location)
            for name, column in sorted(self.columns.items())
        }
        return TableSummary(columns=columns, ignored_columns=self.ignored_columns)

    def get_warnings(self, summary: TableSummary) -> list[str]:
        warnings, withheld_columns = list(self.warnings), []
        for name, column_summary in summary.columns.items():
            column, column_type = self.columns[name], column_summary.column_type
            has_strings = column_type in (ColumnType.CATEGORICAL, ColumnType.TEXT)
            if has_strings and (column.codes < 0).mean() > MIXED_COLUMN_FRACTION:
                # Warnings reach reports and the Flower server, so they must not quote a cell.
                warnings.append(
                    f"{self.format_location(int(column.is_non_numeric.argmax()))}: the cell in the "
                    f"column '{column.name}' is not a number, so the column is read as strings."
                )
            if column_type in (ColumnType.PRIVATE, ColumnType.TEXT):
                withheld_columns.append(column.name)
        if withheld_columns:
            warnings.append(
                f"{self.source_name}: no values are sent for columns detected as identifiers, "
                f"dates or free text: {format_quoted_list(withheld_columns)}."
            )
        return warnings

    def mask_rare_values(self, rows: IndexArray) -> Self:
        # The sum of a nearly empty column would disclose its values.
        columns = dict(self.columns)
        for name, column in self.columns.items():
            number_count = (column.codes[rows] < 0).sum()
            if 0 < number_count < MIN_CATEGORY_COUNT and not column.is_non_numeric.any():
                numbers = np.full(len(self), np.nan)
                columns[name] = Column(column.name, numbers, np.zeros(len(self), np.int32), [""])
        return replace(self, columns=columns)
