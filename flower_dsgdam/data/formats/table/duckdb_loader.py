"""Loading a CSV, TSV or Parquet file into DuckDB, without silently dropping a row or cell."""

import glob
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np

from flower_dsgdam.data.formats.text import iter_lines
from flower_dsgdam.data.preprocessing.strings import normalize_text
from flower_dsgdam.data.records import IndexArray
from flower_dsgdam.errors import InputError

HEADER_SEARCH_LINES = 100
"""The header must be within this many lines of the start of the file."""
MAX_COLUMNS = 10_000

_CSV_OPTIONS = """header = false, null_padding = true, quote = '"', escape = '"', comment = ''"""
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")


@dataclass(frozen=True)
class RawTable:
    """Describes the DuckDB table `cells`, which has a file's rows in the columns c0, c1, …"""

    column_names: list[str]
    line_numbers: IndexArray
    """The one-based indices of the data rows in `cells`."""
    location_unit: str
    numeric_columns: Collection[int]
    warnings: list[str]
    delimiter: str = ""


def load_table(
    connection: duckdb.DuckDBPyConnection, path: Path, expected_names: Collection[str]
) -> RawTable:
    """Create the table `cells`. The header is detected by the normalized `expected_names`."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _load_parquet(connection, _escape_path(path))
        with TemporaryDirectory(prefix="dsgdam-") as temporary_directory:
            # DuckDB rejects mixed line endings and does not count empty lines.
            normalized_path = Path(temporary_directory, "table.csv")
            with normalized_path.open("wb") as file:
                file.writelines(b" \n" if line == b"\n" else line for line in iter_lines(path))
            return _load_text(connection, _escape_path(normalized_path), path, expected_names)
    except duckdb.Error as error:
        raise _make_parse_error(path, error) from error


def _escape_path(path: Path) -> str:
    """DuckDB would interpret `a[1].csv` as a glob pattern, and `s3:…` as a URL."""
    return glob.escape(str(path.absolute()))


def _load_parquet(connection: duckdb.DuckDBPyConnection, escaped_path: str) -> RawTable:
    file = "read_parquet(?, hive_partitioning = false)"
    schema = connection.execute(f"DESCRIBE FROM {file}", [escaped_path]).fetchall()
    aliases = ", ".join(f"c{index}" for index in range(len(schema)))
    create_sql = f"CREATE TABLE cells AS FROM {file} AS file({aliases})"
    ((row_count,),) = connection.execute(create_sql, [escaped_path]).fetchall()
    numeric_columns = {
        index for index, field in enumerate(schema) if _NUMERIC_TYPE.fullmatch(field[1])
    }
    return RawTable(
        [field[0].strip() for field in schema], np.arange(row_count) + 1, "row", numeric_columns, []
    )


def _load_text(
    connection: duckdb.DuckDBPyConnection,
    escaped_path: str,
    path: Path,
    expected_names: Collection[str],
) -> RawTable:
    # DuckDB detects only the delimiter. Sniffing is lenient so that a title or a malformed row does
    # not affect it; the read below is strict so that such rows are reported.
    ((delimiter, column_count),) = connection.execute(
        f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {_CSV_OPTIONS}, all_varchar = true, "
        "ignore_errors = true)",
        [escaped_path],
    ).fetchall()
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{path} has {column_count:,} columns, above the limit of {MAX_COLUMNS:,}; "
            "save it as LIBSVM."
        )
    fields = [f"c{index}" for index in range(column_count + 1)]
    # No cell equals `nullstr`, so an empty cell is '' and only a missing cell is NULL.
    connection.execute(
        f"CREATE TABLE cells AS FROM read_csv(?, {_CSV_OPTIONS}, delim = ?, columns = ?, "
        "nullstr = ?, auto_detect = false, skip = 0, parallel = false, "
        "hive_partitioning = false, buffer_size = 4194304)",
        [escaped_path, delimiter, dict.fromkeys(fields, "VARCHAR"), "\x01"],
    )
    first_rows = connection.execute(f"FROM cells LIMIT {HEADER_SEARCH_LINES}").fetchall()
    header_index = _find_header_index(
        [[normalize_text(cell or "") for cell in row] for row in first_rows], expected_names, path
    )
    names = [cell.strip() for cell in first_rows[header_index] if cell is not None]
    named_column_count = max(index for index, name in enumerate(names, 1) if name)

    def build_has_text_sql(columns: Sequence[str]) -> str:
        return rf"regexp_matches(concat({', '.join(columns) or 'NULL'}), '[^\s\p{{Z}}]')"

    # Two stray quotes merge all the rows between them into one cell.
    embedded_row_pattern = (
        rf"\n([^\n\x01]*\x{ord(delimiter):02x}){{{min(named_column_count - 1, 100)}}}[^\x01]*\n"
    )
    row_flags = connection.execute(
        f"SELECT {build_has_text_sql(fields)} AS has_values, "
        f"c{named_column_count - 1} IS NULL AS too_short, "
        f"{build_has_text_sql(fields[len(names) :])} AS too_long, "
        f"regexp_matches(concat_ws(chr(1), {', '.join(fields)}), '{embedded_row_pattern}') "
        "AS has_merged_rows FROM cells"
    ).fetchnumpy()
    is_data_row = np.array(row_flags["has_values"], bool)
    title_row_count = int(is_data_row[:header_index].sum())
    is_data_row[: header_index + 1] = False
    for flag, comparison in [("too_short", "fewer"), ("too_long", "more")]:
        if (is_invalid := is_data_row & np.asarray(row_flags[flag], bool)).any():
            raise InputError(
                f"{path}, line {is_invalid.argmax() + 1} has {comparison} cells than the header's "
                f"{len(names)}; correct or remove it, and quote any cell that contains "
                f"{delimiter!r}."
            )
    warnings = []
    if title_row_count:
        warnings.append(
            f"{path}: the header is line {header_index + 1}; the lines above it are skipped."
        )
    if (has_merged_rows := is_data_row & np.asarray(row_flags["has_merged_rows"], bool)).any():
        warnings.append(
            f"{path}, line {has_merged_rows.argmax() + 1}: a quoted cell spans lines that look "
            "like rows but are read as one cell; remove the quote if it is unintended."
        )
    return RawTable(names, np.flatnonzero(is_data_row) + 1, "line", (), warnings, delimiter)


def _find_header_index(
    first_rows: list[list[str]], expected_names: Collection[str], path: Path
) -> int:
    """The first row with an expected column name. Title rows above it have fewer cells."""
    cell_counts = [sum(map(bool, row)) for row in first_rows]
    if not (max_count := max(cell_counts, default=0)):
        raise InputError(f"There are no rows in {path}; add at least one.")
    last_index = cell_counts.index(max_count) if max_count > 2 else len(first_rows)
    candidates = [index for index, count in enumerate(cell_counts) if count >= min(2, max_count)]
    for index in candidates:
        if index <= last_index and not set(first_rows[index]).isdisjoint(expected_names):
            return index
    return next(index for index in candidates if cell_counts[index] >= max_count - 1)


def _make_parse_error(path: Path, error: duckdb.Error) -> InputError:
    """Reduce DuckDB's multi-line error message to one sentence."""
    message = str(error)
    line = re.search(r"CSV Error on Line: (\d+)", message)
    location = f"{path}, line {line[1]}" if line else str(path)
    for marker, reason in [
        ("Invalid unicode", "is not UTF-8; save the file as CSV in UTF-8"),
        ("Expected Number of Columns", "has more cells than the header; correct or remove it"),
        ("unterminated quote", "has an unterminated quote; close it, or escape it by doubling it"),
    ]:
        if marker in message:
            return InputError(f"{location} {reason}.")
    return InputError(
        f"Cannot read {location} as a table ({message.splitlines()[0].rstrip('.')}); "
        "save it again, as Parquet or as CSV in UTF-8."
    )
