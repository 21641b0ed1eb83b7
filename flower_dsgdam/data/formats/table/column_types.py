"""Heuristics that infer a column's type from its name and values."""

import re
from enum import StrEnum
from typing import Annotated, Literal

import numpy as np

from flower_dsgdam.data.formats.table.column import NUMERIC_NA_VALUES, Column, LocationFormatter
from flower_dsgdam.data.preprocessing.scaling import FloatArray
from flower_dsgdam.data.preprocessing.strings import (
    NEGATIVE_STRINGS,
    POSITIVE_STRINGS,
    normalize_text,
)
from flower_dsgdam.data.records import IndexArray
from flower_dsgdam.schema import Schema, stored_as

MIN_CATEGORY_COUNT = 5
"""A worker sends no category, and no column sum, that has fewer values than this."""
MAX_CATEGORY_LENGTH = 80
MAX_ORDINAL_CARDINALITY = 12
"""Up to this many distinct values are an ordinal scale or a code, however rarely they repeat."""
MIN_SAMPLE_SIZE = 20
"""Fewer numbers than this can all be distinct by chance."""

_IDENTIFIER_NAME = re.compile(
    r"(^id |\b(id|uuid|guid|identifier|mrn|ssn|e ?mail|(tele)?phone( number)?|surname)$)"
    r"|^(first |last |full )?name$|^(unnamed 0|index level)( \d+)?$|^row ?names$"
    r"|^(patient|person|participant|customer|client|user|account)$"
    r"|^(patient|subject|person|participant|customer|client|member|user|account|record|case|row)"
    r" ?(id|name|no|nr|nbr|num|number|code|key)$"
)
_SEQUENCE_NAME = re.compile(r"\b(no|nr|nbr|number|key)$|^(idx|index|row|subject|case)$")
_MEASUREMENT_NAME = re.compile(
    r"\b(age|amount|amt|area|assets|balance|budget|bytes|cost|count|days|duration|income|population"
    r"|price|rank|revenue|salary|sales|score|size|total|turnover|value|volume|year)s?\b"
)
_BOOLEAN_STRINGS = POSITIVE_STRINGS | NEGATIVE_STRINGS | NUMERIC_NA_VALUES
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{2,4})(\D.*)?")


class ColumnType(StrEnum):
    """The values are sent to other processes."""

    NUMERIC = "numbers"
    CATEGORICAL = "categories"
    EMPTY = "empty"
    TEXT = "text"
    """Too varied to send any category, though the categories of other workers apply."""
    PRIVATE = "private"
    """Excluded on every worker."""


class ColumnSummary(Schema):
    """What a data source sends about one column. Fields that its type does not use are None."""

    column_type: Annotated[ColumnType, stored_as("kind")]
    has_missing_values: Annotated[bool | None, stored_as("blanks")] = None
    has_low_cardinality: Annotated[bool | None, stored_as("few")] = None
    categories: Annotated[list[str] | None, stored_as("categories")] = None
    private_content: Annotated[Literal["identifiers", "dates"] | None, stored_as("holds")] = None


def infer_column_type(
    column: Column, rows: IndexArray, format_location: LocationFormatter
) -> ColumnSummary:
    """Infer the type from the entire column, and list the frequent categories of `rows`."""
    numbers = column.numbers[column.codes < 0]
    string_count = int(column.is_non_numeric.sum())
    has_missing_values = bool(np.isnan(column.numbers[rows]).sum() >= MIN_CATEGORY_COUNT)
    if not string_count and not len(numbers):
        return ColumnSummary(column_type=ColumnType.EMPTY, has_missing_values=has_missing_values)

    strings = {key for key in column.category_keys if key}
    number_cardinality = len(np.unique(numbers))
    cardinality = number_cardinality + len(strings)
    is_boolean = strings <= _BOOLEAN_STRINGS and np.isin(numbers, (0, 1)).all()
    value_count = len(numbers) + string_count
    if (not is_boolean and _is_named_as_identifier(column.name, value_count, cardinality)) or (
        not string_count and _is_sequential_id(column.name, numbers, number_cardinality)
    ):
        return ColumnSummary(column_type=ColumnType.PRIVATE, private_content="identifiers")
    if not string_count:
        return ColumnSummary(
            column_type=ColumnType.NUMERIC,
            has_missing_values=has_missing_values,
            has_low_cardinality=number_cardinality <= MAX_ORDINAL_CARDINALITY,
        )
    if len(numbers) >= 4 * string_count and number_cardinality > MAX_ORDINAL_CARDINALITY:
        raise column.make_non_numeric_error(int(column.is_non_numeric.argmax()), format_location)
    if 2 * sum(bool(_DATE.fullmatch(string)) for string in strings) > cardinality:
        return ColumnSummary(column_type=ColumnType.PRIVATE, private_content="dates")

    counts = column.count_categories(rows)
    categories = [
        key
        for key, count in counts.items()
        if count >= MIN_CATEGORY_COUNT and len(key) <= MAX_CATEGORY_LENGTH
    ]
    covered_row_count = sum(counts[key] for key in categories if key)
    if len(counts) > MAX_ORDINAL_CARDINALITY and 2 * covered_row_count < len(rows) - counts[""]:
        return ColumnSummary(column_type=ColumnType.TEXT)
    return ColumnSummary(column_type=ColumnType.CATEGORICAL, categories=sorted(categories))


def _separate_words(name: str) -> str:
    """Convert `PatientID`, `patient_id` and `Patient-Id` to `patient id`."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("#", " number ")
    return normalize_text(re.sub(r"[\W_]+", " ", separated))


def _is_named_as_identifier(name: str, value_count: int, cardinality: int) -> bool:
    # A few values with many rows each, as in `ward_id`, identify groups rather than individuals.
    identifies_groups = cardinality <= MIN_SAMPLE_SIZE and value_count >= 30 * cardinality
    return bool(_IDENTIFIER_NAME.search(_separate_words(name))) and not identifies_groups


def _is_sequential_id(name: str, numbers: FloatArray, cardinality: int) -> bool:
    """Detect nearly unique integers that are named as a sequence, consecutive, or long codes."""
    if len(numbers) < MIN_SAMPLE_SIZE or cardinality < 0.95 * len(numbers) or (numbers % 1).any():
        return False
    minimum, maximum = float(numbers.min()), float(numbers.max())
    is_consecutive = maximum - minimum < 1.25 * cardinality
    has_fixed_length = len(f"{minimum:.0f}") == len(f"{maximum:.0f}")
    is_long_code = minimum >= 1e7 and has_fixed_length and maximum > 2 * minimum
    words = _separate_words(name)
    if _SEQUENCE_NAME.search(words):
        return True
    return (is_consecutive or is_long_code) and not _MEASUREMENT_NAME.search(words)
