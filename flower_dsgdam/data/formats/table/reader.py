"""Reading a table file into its labels and its feature columns."""

from collections.abc import Collection
from pathlib import Path

import duckdb
import numpy as np

from flower_dsgdam.data.formats.table.column import Column
from flower_dsgdam.data.formats.table.duckdb_loader import RawTable, load_table
from flower_dsgdam.data.formats.table.number_parsing import (
    AMBIGUOUS_POINT_PATTERN,
    parse_localized_numbers,
)
from flower_dsgdam.data.formats.table.records import TableRecords
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.preprocessing.strings import normalize_text
from flower_dsgdam.data.records import MAX_ABS_VALUE
from flower_dsgdam.errors import InputError, format_quoted_list, format_suggestion

DEFAULT_LABEL_COLUMNS = ("label", "target", "class", "y")
_DUCKDB_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "threads": 1,
}


def read_table(
    path: Path, label: str | None, ignore: Collection[str], selected_columns: Collection[str] | None
) -> TableRecords:
    """Read the label and all columns not in `ignore`, or only `selected_columns` and no label."""
    expected_names = selected_columns or (
        [normalize_text(label)] if label else DEFAULT_LABEL_COLUMNS
    )
    with duckdb.connect(config=_DUCKDB_CONFIG) as connection:
        connection.execute("SET enable_progress_bar = false")
        table = load_table(connection, path, expected_names)
        column_indices = _index_columns(table.column_names, path, selected_columns)
        labeled = selected_columns is None
        label_key = _find_label_column(label, column_indices, path) if labeled else None
        ignored = {key: key in column_indices for key in sorted(map(normalize_text, ignore))}
        columns = {
            key: _fetch_column(connection, index, table)
            for key, index in column_indices.items()
            if key == label_key or key not in ignored
        }
        warnings = list(table.warnings)
        for index, name in enumerate(table.column_names):
            if (
                not name
                and not selected_columns
                and _has_values(_fetch_column(connection, index, table))
            ):
                warnings.append(f"{path}: column {index + 1} has no name and is skipped.")
    warnings += [f"{path} has no column '{key}' to ignore." for key in ignored if not ignored[key]]

    records = TableRecords(
        str(path), None, {}, table.line_numbers, table.location_unit, ignored, warnings
    )
    records.columns = parse_localized_numbers(columns, records.format_location, table.delimiter)
    if label_key is not None:
        records.labels = _extract_labels(records.columns.pop(label_key), records)
    return records


def _index_columns(
    names: list[str], path: Path, selected_columns: Collection[str] | None
) -> dict[str, int]:
    column_indices: dict[str, int] = {}
    for index, key in enumerate(map(normalize_text, names)):
        if (
            key
            and (not selected_columns or key in selected_columns)
            and column_indices.setdefault(key, index) != index
        ):
            raise InputError(
                f"{path} has two columns named '{names[index]}'; use unique names in the header."
            )
    return column_indices


def _find_label_column(label: str | None, keys: Collection[str], path: Path) -> str:
    if len(keys) == 1:
        raise InputError(
            f"{path} is parsed as a single column; separate the cells with commas, semicolons or "
            "tabs, and close every quote."
        )
    if label is not None:
        if normalize_text(label) not in keys:
            raise InputError(
                f"{path} has no column '{label}'; {format_suggestion(normalize_text(label), keys)}"
            )
        return normalize_text(label)
    candidates = [name for name in DEFAULT_LABEL_COLUMNS if name in keys]
    if len(candidates) != 1:
        raise InputError(
            f"Specify the label column of {path} with --label; "
            f"its header has {format_quoted_list(list(keys))}."
        )
    return candidates[0]


def _fetch_column(connection: duckdb.DuckDBPyConnection, index: int, table: RawTable) -> Column:
    """Fetch one column. DuckDB converts plain numbers, and returns all other cells as strings."""
    text_sql = f"coalesce(trim(c{index}::VARCHAR), '')"
    # A larger number stays a string: it is a code, such as the hexadecimal 1234e56, or an error.
    number_sql, is_plain_sql = f"c{index}::DOUBLE", f"abs(number) <= {MAX_ABS_VALUE}"
    if index not in table.numeric_columns:
        number_sql = f"try_cast({text_sql} AS DOUBLE)"
        is_plain_sql += f" AND NOT regexp_full_match({text_sql}, '{AMBIGUOUS_POINT_PATTERN}|.*_.*')"
    result = connection.execute(
        f"SELECT CASE WHEN {is_plain_sql} THEN number ELSE 'nan' END AS value, "
        f"CASE WHEN isnan(value) THEN {text_sql} END AS string "
        f"FROM (SELECT c{index}, {number_sql} AS number FROM cells)"
    ).fetchnumpy()
    numbers = np.asarray(result["value"], np.float64)[table.line_numbers - 1]
    is_string = np.isnan(numbers)
    string_codes: dict[str, int] = {}
    codes = np.full(len(numbers), -1, np.int32)
    codes[is_string] = [
        string_codes.setdefault(string, len(string_codes))
        for string in np.asarray(result["string"])[table.line_numbers[is_string] - 1]
    ]
    return Column(
        table.column_names[index], numbers, codes, [string.strip() for string in string_codes]
    )


def _has_values(column: Column) -> bool:
    return bool((column.codes < 0).any()) or any(column.category_keys)


def _extract_labels(column: Column, records: TableRecords) -> Labels:
    is_missing = np.array([not key for key in column.category_keys] + [False])[column.codes]
    if is_missing.any():
        raise InputError(
            f"{records.format_location(int(is_missing.argmax()))} has no label in the column "
            f"'{column.name}' (unlabeled rows: {is_missing.sum():,}); "
            "add the label, or remove the row."
        )
    if not column.strings:
        return Labels.from_numbers(column.numbers)
    _, codes = column.factorize(np.arange(len(records)))
    _, first_rows = np.unique(codes, return_index=True)
    return Labels.from_strings([column.format_cell(row) for row in first_rows], codes)
