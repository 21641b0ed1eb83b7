"""Raw labels, and their mapping to class indices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_dsgdam.data.dataset import TargetType
from flower_dsgdam.data.preprocessing.strings import format_number, normalize_text, parse_number
from flower_dsgdam.errors import InputError, format_quoted_list
from flower_dsgdam.schema import Schema, stored_as

MAX_CLASSES = 1000
MAX_INTEGER_CLASSES = 20
"""For the target type `either`, more distinct integers than this are a continuous target."""


def normalize_label(label: str) -> str:
    """The key under which different representations of one label compare equal."""
    number = parse_number(label)
    return normalize_text(label) if number is None else format_number(number)


def deduplicate_labels(labels: Iterable[str]) -> list[str]:
    """One representation of each label, sorted. The result is independent of the input order."""
    unique_labels = {normalize_label(label): label for label in sorted(set(labels))}
    return sorted(unique_labels.values(), key=_get_sort_key)


def _get_sort_key(label: str) -> tuple[bool, float, str]:
    number = parse_number(label)
    return number is None, number or 0.0, normalize_text(label)


@dataclass(frozen=True, eq=False)
class Labels:
    """The distinct labels, as numbers or as strings, and each row's index into them."""

    values: NDArray[np.float64] | list[str]
    codes: NDArray[np.int64]

    @classmethod
    def from_numbers(cls, numbers: NDArray[Any]) -> Self:
        """From each row's numeric label."""
        return cls(*np.unique(numbers.astype(np.float64), return_inverse=True))

    @classmethod
    def from_strings(cls, strings: Sequence[str], codes: NDArray[Any]) -> Self:
        """From each row's index into `strings`, several of which may represent one label."""
        values = deduplicate_labels(strings)
        codes_by_key = {normalize_label(value): code for code, value in enumerate(values)}
        new_codes = [codes_by_key[normalize_label(string)] for string in strings]
        return cls(values, np.array(new_codes, np.int64)[codes])

    def get_names(self, codes: Iterable[int]) -> list[str]:
        """The labels with these codes, as strings."""
        if isinstance(self.values, list):
            return [self.values[code] for code in codes]
        return [format_number(float(self.values[code])) for code in codes]

    def to_numbers(self, source_name: str) -> NDArray[np.float64]:
        """Each row's label as a number. Raises `InputError` if one is non-numeric."""
        if not isinstance(self.values, list):
            return self.values[self.codes]
        if non_numeric := [label for label in self.values if parse_number(label) is None]:
            raise InputError(
                f"This problem requires numeric labels, but {source_name} has '{non_numeric[0]}'; "
                "choose another label column or a classification problem."
            )
        return np.array([float(label) for label in self.values])[self.codes]

    def is_continuous(self, target: TargetType) -> bool:
        """Whether the labels are a regression target rather than classes."""
        if target != "either" or isinstance(self.values, list):
            return target == "number"
        return len(self.values) > MAX_INTEGER_CLASSES or bool((self.values % 1).any())


class LabelEncoder(Schema):
    """Maps labels to class indices."""

    class_names: Annotated[tuple[str, ...], stored_as("names")]
    class_indices: Annotated[dict[str, int], stored_as("index")]
    """The class of each normalized label."""
    default_class: Annotated[int | None, stored_as("rest")] = None
    """The class of every other label, or None if other labels are an error."""

    @classmethod
    def from_names(cls, names: Sequence[str], default_class: int | None = None) -> Self:
        """One class for each name."""
        indices = {normalize_label(name): index for index, name in enumerate(names)}
        return cls(class_names=tuple(names), class_indices=indices, default_class=default_class)

    def compute_proportions(
        self, names: Sequence[str], counts: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """The class proportions, from the row count of each name and, last, of all other labels."""
        default_class = self.default_class or 0
        classes = [self.class_indices.get(normalize_label(name), default_class) for name in names]
        return np.bincount([*classes, default_class], counts / counts.sum()).astype(np.float64)

    def encode(
        self, labels: Labels, rows: NDArray[np.int64], source_name: str
    ) -> NDArray[np.int64]:
        """The class index of each of `rows`."""
        unique_codes, inverse = np.unique(labels.codes[rows], return_inverse=True)
        names = labels.get_names(unique_codes)
        classes = [
            self.class_indices.get(normalize_label(name), self.default_class) for name in names
        ]
        if None in classes:
            raise InputError(
                f"{source_name} has the label '{names[classes.index(None)]}', which is not a "
                f"training class ({format_quoted_list(self.class_names)}); "
                "use the same labels in every file."
            )
        return np.array(classes, np.int64)[inverse]
