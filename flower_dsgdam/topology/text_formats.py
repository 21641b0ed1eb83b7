"""Edge lists and weight matrices as delimited text. All detection of their format is here."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology.generators import check_size
from flower_dsgdam.topology.graph_spec import Edge, GraphSpec

# The accepted header names of an edge list's source, target and weight columns.
_EDGE_COLUMN_PATTERNS = (
    re.compile(r"source|src|from|(node|worker|device|peer)[ _]1", re.I),
    re.compile(r"target|dst|dest|destination|to|(node|worker|device|peer)[ _]2", re.I),
    re.compile(r"weights?|w", re.I),
)
_COMMENT = re.compile(r'(^"?|\s)#.*')
# A first cell such as `#REF!` or `#N/A`, which would otherwise be a comment.
_SPREADSHEET_ERROR = re.compile(r' *"?(#N/A|#[A-Z0-9/]+[!?])"? *[,;\t]')
_NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)(?:/([1-9]\d*)| ?(%))?", re.I)
_ZERO_OR_ONE = re.compile(r"[01](\.0*(e\+00)?)?")
# The attribute dict that `networkx.write_edgelist` appends to each edge.
_NETWORKX_ATTRIBUTES = re.compile(r"\{(?:.*'weight': (?:np\.\w+\()?([^,})]+))?.*\}$")


class _Row(NamedTuple):
    location: str
    fields: list[str]


def parse_graph_text(text: str, path: Path) -> GraphSpec:
    """Parse an edge list or a matrix. `path` is for error messages."""
    rows = list(_iter_rows(text, path))
    if rows and (columns := _find_edge_columns(rows[0].fields)):
        rows = [_select_columns(row, columns) for row in rows[1:]]
    elif rows and _is_matrix(rows):
        return _parse_matrix(rows)
    if not rows:
        raise InputError(f"{path} has no edges; write one edge per line, as in '0 1'.")
    return GraphSpec.from_edges(_parse_edge(row, len(rows[0].fields)) for row in rows)


def parse_weight(field: str, location: str) -> float:
    """Parse `0.25`, `0,25`, `1/4` or `25%`."""
    if not (match := _NUMBER.fullmatch(field)):
        raise InputError(
            f"{location} has the weight {field[:40]!r}, which is not a number; "
            "write a number such as 0.25."
        )
    digits, denominator, percent = match.groups()
    return float(digits.replace(",", ".")) / float(denominator or (100 if percent else 1))


def _iter_rows(text: str, path: Path) -> Iterator[_Row]:
    """The non-empty lines, without comments, trailing empty fields or Excel's `sep=` line."""
    is_first_row, has_tab_header = True, False
    for line_number, line in enumerate(text.splitlines(), 1):
        location = f"Line {line_number} of {path}"
        if match := _SPREADSHEET_ERROR.match(line):
            raise InputError(
                f"{location} starts with the spreadsheet error {match[1]}; correct that cell."
            )
        line = _NETWORKX_ATTRIBUTES.sub(r"\1", _COMMENT.sub("", line).rstrip())
        try:
            if is_first_row:
                has_tab_header = bool(_find_edge_columns(_split_at_delimiter(line, "\t")))
            # An ignored column, which is at least a third one, may contain other delimiters.
            uses_tabs = has_tab_header and (is_first_row or line.count("\t") >= 2)
            fields = _split_at_delimiter(line, "\t") if uses_tabs else _split_line(line)
        except csv.Error as error:
            raise InputError(f"{location} cannot be parsed ({error}); correct it.") from error
        while fields and not fields[-1]:
            fields.pop()
        if fields and not (line_number == 1 and line.startswith("sep=")):
            is_first_row = False
            yield _Row(location, fields)


def _split_line(line: str) -> list[str]:
    """Split one line. `csv.Sniffer` cannot tell a decimal comma from a delimiter."""
    # Among whitespace-separated fields, a comma between two digits is a decimal separator.
    uses_whitespace = re.search(r"[^\s,]\s+[^\s,]", line) and not re.search(r"\D,|,\D", line)
    candidates = ";" if uses_whitespace else ";\t,"
    delimiter = next((candidate for candidate in candidates if candidate in line), None)
    if delimiter is None and not ("\t" in line and " " not in line):
        line, delimiter = " ".join(line.split()), " "
    return _split_at_delimiter(line, delimiter or "\t")


def _split_at_delimiter(line: str, delimiter: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [field.strip() for field in fields]


def _find_edge_columns(header: list[str]) -> list[int]:
    """The indices of the source, target and optional weight columns; empty if not a header."""
    source, target, weight = (
        [index for index, name in enumerate(header) if pattern.fullmatch(name)][:1]
        for pattern in _EDGE_COLUMN_PATTERNS
    )
    return source + target + weight if source and target else []


def _select_columns(row: _Row, columns: list[int]) -> _Row:
    location, fields = row
    return _Row(location, [fields[index] if index < len(fields) else "" for index in columns])


def _is_matrix(rows: list[_Row]) -> bool:
    """Distinguish a matrix from an edge list. The shape decides, except up to three workers."""
    field_counts = sorted(len(row.fields) for row in rows)
    median_field_count = field_counts[len(field_counts) // 2]
    if median_field_count > 3 or (not rows[0].fields[0] and len(rows) <= 4):
        return True
    if len(rows) > 4:
        return False
    node_fields = [field for row in rows for field in row.fields[:2]]
    if any(_NUMBER.fullmatch(field) and parse_weight(field, "") % 1 for field in node_fields):
        return True
    is_binary = all(_ZERO_OR_ONE.fullmatch(field) for row in rows for field in row.fields)
    return is_binary and set(field_counts) == {len(rows)}


def _parse_edge(row: _Row, expected_field_count: int) -> Edge:
    location, fields = row
    if len(fields) not in (2, 3) or not all(fields[:2]):
        raise InputError(
            f"{location} is not an edge; write two workers and an optional weight, as in "
            "'0 1 0.25', or start the line with #."
        )
    if len(fields) != expected_field_count:
        raise InputError(
            f"{location} has {len(fields)} fields, but the first edge has "
            f"{expected_field_count}; specify a weight for every edge or for none."
        )
    weight = parse_weight(fields[2], location) if len(fields) == 3 else None
    return Edge(_normalize_node(fields[0]), _normalize_node(fields[1]), weight, location)


def _normalize_node(field: str) -> str:
    """NumPy and spreadsheets write worker 3 as 3.0, and host names are case-insensitive."""
    if "." in field and _NUMBER.fullmatch(field) and parse_weight(field, "").is_integer():
        return str(int(parse_weight(field, "")))
    return field.lower()


def _parse_matrix(rows: list[_Row]) -> GraphSpec:
    """Parse a square matrix, with optional column labels, or column and row labels."""
    header = rows[0] if _is_matrix_header(rows[0].fields, len(rows) - 1) else None
    body = rows[1:] if header else rows
    size = len(body)
    check_size(size)
    nodes, first_column = list(map(str, range(size))), 0
    if header:
        nodes = [_normalize_node(field) for field in header.fields[-size:]]
        first_column = int(len(body[0].fields) == size + 1)
        if len(header.fields) - size not in (0, first_column) or len(set(nodes) - {""}) != size:
            raise InputError(
                f"{header.location} is neither a row of weights nor a header with {size} worker "
                "names; correct it, or start it with #."
            )
    matrix_rows = []
    for node, (location, fields) in zip(nodes, body, strict=True):
        if len(fields) != first_column + size:
            raise InputError(
                f"{location} has {len(fields) - first_column} weights in a matrix of {size} rows; "
                "make the matrix square, with 0 where there is no edge."
            )
        if first_column and _normalize_node(fields[0]) != node:
            raise InputError(
                f"{location} has the row label '{fields[0]}', expected '{node}'; "
                "put rows and columns in the same order."
            )
        values = fields[first_column:]
        weights = [0.0 if field == "0" else parse_weight(field, location) for field in values]
        matrix_rows.append(np.array(weights))
    return GraphSpec.from_matrix(csr_array(np.stack(matrix_rows)), nodes)


def _is_matrix_header(fields: list[str], size: int) -> bool:
    index_labels = [[str(start + index) for index in range(size)] for start in (0, 1)]
    if _NUMBER.fullmatch(fields[0]):
        return fields in index_labels
    return fields[1:] in index_labels or not any(map(_NUMBER.fullmatch, fields))
