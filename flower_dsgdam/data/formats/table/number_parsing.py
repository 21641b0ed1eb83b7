"""Heuristics that parse locale-specific numbers."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flower_dsgdam.data.formats.table.column import Column, LocationFormatter
from flower_dsgdam.data.preprocessing.strings import normalize_text
from flower_dsgdam.data.records import MAX_ABS_VALUE
from flower_dsgdam.errors import InputError

AMBIGUOUS_POINT_PATTERN = r"[+-]?[1-9]\d{0,2}\.\d{3}"

_IGNORED_SYMBOLS = re.compile(r"[$€£¥₹]|(?<=\d)[ '’](?=\d{3}(?!\d))|^'")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_NUMBER = re.compile(
    r"""[+-]?(?:
        (?P<integer>\d+)
      | (?P<ambiguous>[1-9]\d{0,2}[.,]\d{3})
      | (?P<point>\d*\.\d+(?:e[+-]?\d+)? | [1-9]\d{0,2}(?:,\d{2})*(?:,\d{3})+(?:\.\d+)?)
      | (?P<comma>\d*,\d+(?:e[+-]?\d+)? | [1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?)
    )(?P<percent>\ ?%)?""",
    re.VERBOSE | re.ASCII,
)


def parse_localized_numbers(
    columns: Mapping[str, Column], format_location: LocationFormatter, delimiter: str
) -> dict[str, Column]:
    """Convert strings such as `1,5`, `$1,200.50`, `(3)` and `12%` to numbers.

    The separator in `1,234` is resolved from the other cells of its column, or else of its file.
    Without evidence, `1.234` has a decimal point, except in a semicolon-delimited file, where
    decimal commas are common.
    """
    separators = {key: _find_decimal_separators(column) for key, column in columns.items()}
    file_separators = set().union(*separators.values()) or (
        {".", ","} if delimiter == ";" else set()
    )
    return {
        key: _convert_column(column, separators[key] or file_separators, format_location)
        for key, column in columns.items()
    }


def _match_number(string: str) -> re.Match[str] | None:
    if match := _NUMBER.fullmatch(string):
        return match
    stripped = _IGNORED_SYMBOLS.sub("", normalize_text(string)).replace("−", "-").strip()
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(stripped):
        stripped = "-" + (negative[1] or negative[2])
    return _NUMBER.fullmatch(stripped)


def _find_decimal_separators(column: Column) -> set[str]:
    """The decimal separators of the column's unambiguous cells."""
    separators = {"."} if (column.numbers[column.codes < 0] % 1).any() else set()
    for match in map(_match_number, column.strings):
        if match and (match["point"] or match["comma"]):
            separators.add("." if match["point"] else ",")
    return separators


def _convert_column(
    column: Column, separators: set[str], format_location: LocationFormatter
) -> Column:
    values = np.full(len(column.strings) + 1, np.nan)
    for code, match in enumerate(map(_match_number, column.strings)):
        if not match:
            continue
        separator = "," if match["comma"] else "."
        if ambiguous := match["ambiguous"]:
            if len(separators) == 1:
                (separator,) = separators
            elif separators or "," in ambiguous:
                location = format_location(int(np.argmax(column.codes == code)))
                raise InputError(
                    f"{location}: '{column.strings[code]}' in the column '{column.name}' may have "
                    "a decimal or a thousands separator; save the file comma-delimited, with "
                    "decimal points and no thousands separators."
                )
        digits = (
            match[0].rstrip(" %").replace("," if separator == "." else ".", "").replace(",", ".")
        )
        values[code] = float(digits) / (100 if match["percent"] else 1)

    values[np.abs(values) > MAX_ABS_VALUE] = np.nan
    numbers = np.where(column.codes < 0, column.numbers, values[column.codes])
    string_codes = np.flatnonzero(np.isnan(values[:-1]))
    new_codes = np.full(len(values), -1, np.int32)
    new_codes[string_codes] = np.arange(len(string_codes))
    strings = [column.strings[code] for code in string_codes]
    return replace(column, numbers=numbers, codes=new_codes[column.codes], strings=strings)
