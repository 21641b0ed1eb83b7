"""A table column, whose cells are numbers, strings or missing values."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from flower_dsgdam.data.preprocessing.scaling import FloatArray
from flower_dsgdam.data.preprocessing.strings import format_number, normalize_text
from flower_dsgdam.data.records import IndexArray
from flower_dsgdam.errors import InputError

NA_VALUES = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
NUMERIC_NA_VALUES = NA_VALUES | {"?", "-", "--", "–", "—", ".", "none", "missing", "unknown"}
"""Missing values in a numeric column. In a categorical column, only `NA_VALUES` are missing."""

LocationFormatter = Callable[[int], str]
"""Formats the file and line of a row index for a message."""


@dataclass(frozen=True, eq=False)
class Column:
    """Each cell is either a number or one of `strings`."""

    name: str
    numbers: FloatArray
    """NaN where the cell is a string."""
    codes: NDArray[np.int32]
    """An index into `strings`, or -1 where the cell is a number."""
    strings: list[str]

    @cached_property
    def category_keys(self) -> list[str]:
        """The normalized form of each string; empty for a missing value."""
        return ["" if key in NA_VALUES else key for key in map(normalize_text, self.strings)]

    @cached_property
    def is_non_numeric(self) -> NDArray[np.bool_]:
        """For each cell, whether it is a string other than a numeric missing value."""
        flags = [key not in NUMERIC_NA_VALUES for key in self.category_keys]
        return np.array([*flags, False])[self.codes]

    def format_cell(self, row: int) -> str:
        code = self.codes[row]
        return self.strings[code] if code >= 0 else format_number(float(self.numbers[row]))

    def factorize(self, rows: IndexArray) -> tuple[list[str], IndexArray]:
        """The categories of `rows`, possibly with duplicates, and each row's index into them."""
        codes = self.codes[rows].astype(np.int64)
        is_number = codes < 0
        numbers, codes[is_number] = np.unique(self.numbers[rows[is_number]], return_inverse=True)
        string_codes, inverse = np.unique(codes[~is_number], return_inverse=True)
        codes[~is_number] = len(numbers) + inverse
        string_keys = [self.category_keys[code] for code in string_codes]
        return [*map(format_number, numbers.tolist()), *string_keys], codes

    def count_categories(self, rows: IndexArray) -> Counter[str]:
        keys, codes = self.factorize(rows)
        counts: Counter[str] = Counter()
        for key, count in zip(keys, np.bincount(codes).tolist(), strict=True):
            counts[key] += count
        return counts

    def make_non_numeric_error(self, row: int, format_location: LocationFormatter) -> InputError:
        """The error for a string at `row` of a numeric column."""
        return InputError(
            f"{format_location(row)}: the column '{self.name}' is numeric, but this cell is "
            f"{self.format_cell(row)[:60]!r}; correct or clear it, or exclude the column with "
            "--ignore."
        )
