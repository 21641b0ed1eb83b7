"""Choosing the global classes from the workers' labels and the label options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from flower_dsgdam.data.dataset import TargetType
from flower_dsgdam.data.preprocessing.labels import (
    MAX_CLASSES,
    MAX_INTEGER_CLASSES,
    LabelEncoder,
    Labels,
    deduplicate_labels,
    normalize_label,
)
from flower_dsgdam.data.preprocessing.strings import (
    NEGATIVE_STRINGS,
    POSITIVE_STRINGS,
    normalize_text,
    parse_number,
)
from flower_dsgdam.errors import InputError, format_quoted_list, format_suggestion
from flower_dsgdam.schema import Schema, stored_as


class LabelSummary(Schema):
    """What a data source sends about its labels."""

    class_names: Annotated[list[str] | None, stored_as("classes")]
    """None for a continuous target."""


@dataclass(frozen=True)
class LabelConfig:
    """The problem's target type, and the user's comma-separated positive labels."""

    target: TargetType
    positive: str | None = None

    def is_positive(self, label: str) -> bool:
        """Whether `label` equals `positive` or one of its comma-separated items."""
        return self.positive is not None and normalize_label(label) in {
            normalize_label(name) for name in (self.positive, *self.positive.split(","))
        }

    def summarize_labels(
        self, labels: Labels, rows: NDArray[np.int64], source_name: str
    ) -> LabelSummary:
        """Validate the labels of `rows`, and list their class names."""
        if self.target == "number" or (not self.positive and labels.is_continuous(self.target)):
            labels.to_numbers(source_name)
            return LabelSummary(class_names=None)
        names = labels.get_names(np.unique(labels.codes[rows]))
        if self.positive:
            # The other labels form one class, so their names need not be sent.
            names = names if len(names) <= 2 else list(filter(self.is_positive, names))
        elif self.target == "binary" and len(names) > 2:
            raise _make_non_binary_error(names, source_name)
        elif len(names) > min(MAX_CLASSES, max(MAX_INTEGER_CLASSES, 0.9 * len(rows))):
            raise InputError(
                f"{source_name} has {len(names):,} distinct labels in {len(rows):,} training rows, "
                f"too many for classification (at most {MAX_CLASSES:,}, and they must repeat); "
                "choose another label column."
            )
        return LabelSummary(class_names=names)

    def merge_class_names(self, summaries: Mapping[str, LabelSummary]) -> list[str] | None:
        """The union of the workers' class names, or None for a continuous target."""
        names = deduplicate_labels(
            name for summary in summaries.values() for name in summary.class_names or ()
        )
        continuous_workers = [
            worker for worker, summary in summaries.items() if summary.class_names is None
        ]
        non_numeric = [name for name in names if parse_number(name) is None]
        if continuous_workers and non_numeric:
            raise InputError(
                f"The labels are numeric at {continuous_workers[0]}, but another worker has "
                f"'{non_numeric[0]}'; use the same label type for every worker."
            )
        return None if continuous_workers else names

    def build_encoder(
        self, names: list[str], counts: NDArray[np.int64]
    ) -> tuple[LabelEncoder, list[str]]:
        """Return the encoder and any warnings.

        `counts` has the global row count of each name and, last, that of all other labels.
        """
        if self.positive:
            # One worker may use 0 and 1 where the others use no and yes.
            negative_names = [name for name in names if not self.is_positive(name)]
            warning = (
                f"The labels {format_quoted_list(negative_names)} are all negative; "
                "--positive accepts a comma-separated list."
            )
            encoder = self._build_one_vs_rest(self.positive, names, bool(counts[-1]))
            return encoder, [warning] if len(negative_names) > 1 else []
        if len(names) < 2:
            raise InputError(
                f"The training rows have one class only ({format_quoted_list(names)}); "
                "add rows of another class, or choose another label column."
            )
        warnings = []
        if self.target == "binary":
            if len(names) > 2:
                raise _make_non_binary_error(names, "the data")
            positive_index = _infer_positive_index(*names)
            if positive_index is None:
                positive_index = int(counts[1] <= counts[0])
                warnings.append(
                    f"The rarer label, '{names[positive_index]}', is the positive class; "
                    "set --positive to override it."
                )
            names = [names[1 - positive_index], names[positive_index]]
        return LabelEncoder.from_names(names), warnings

    def _build_one_vs_rest(
        self, positive: str, names: list[str], has_unlisted_labels: bool
    ) -> LabelEncoder:
        positive_names = [name for name in names if self.is_positive(name)]
        negative_names = [name for name in names if name not in positive_names]
        positive_keys = {normalize_label(name) for name in positive_names}
        is_single_label = normalize_label(positive) in positive_keys
        for name in [positive] if is_single_label else positive.split(","):
            if normalize_label(name) not in positive_keys:
                remedy = (
                    "check its spelling."
                    if has_unlisted_labels
                    else format_suggestion(name.strip(), names)
                )
                raise InputError(
                    f"No training row has the positive label '{name.strip()}'; {remedy}"
                )
        if not negative_names and not has_unlisted_labels:
            raise InputError(
                "The training rows have one class only, because all labels are positive "
                f"({format_quoted_list(positive_names)}); "
                "add rows of another class, or list fewer labels in --positive."
            )
        indices = dict.fromkeys(sorted(positive_keys), 1)
        positive_class = ",".join(positive_names)
        if len(negative_names) == 1 and not has_unlisted_labels:
            return LabelEncoder(
                class_names=(negative_names[0], positive_class),
                class_indices=indices | {normalize_label(negative_names[0]): 0},
            )
        return LabelEncoder(
            class_names=(f"not {positive_class}", positive_class),
            class_indices=indices,
            default_class=0,
        )


def _infer_positive_index(first: str, second: str) -> int | None:
    """Of two sorted labels, the index of the larger number or of the synonym of yes, if any."""
    if parse_number(first) is not None and parse_number(second) is not None:
        return 1
    keys = normalize_text(first), normalize_text(second)
    for index in (0, 1):
        if keys[index] in POSITIVE_STRINGS and keys[1 - index] in NEGATIVE_STRINGS:
            return index
    return None


def _make_non_binary_error(names: list[str], source_name: str) -> InputError:
    return InputError(
        f"This problem requires two classes, but {source_name} has {len(names):,} labels "
        f"({format_quoted_list(names)}); "
        "list the positive ones in --positive, or use --problem fair."
    )
