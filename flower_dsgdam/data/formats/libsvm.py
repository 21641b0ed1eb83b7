"""LIBSVM files: a label, then `index:value` pairs, on each line."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np

from flower_dsgdam.data.formats.text import iter_lines
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.preprocessing.matrices import MatrixSchema
from flower_dsgdam.data.records import (
    MAX_ABS_VALUE,
    MAX_FEATURES,
    DataFormat,
    IndexArray,
    RawDataset,
    SchemaSummary,
    Subset,
)
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import stored_as

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class LibsvmSummary(SchemaSummary):
    has_index_zero: Annotated[bool, stored_as("has_index_zero")]
    """If true, the file is zero-based. Otherwise it may be zero-based or one-based."""
    last_index: Annotated[int, stored_as("last_index")]


@dataclass(eq=False)
class LibsvmRecords(RawDataset):
    """Column `i` of `values` is the feature with index `i` in the file."""

    data_format = DataFormat.LIBSVM
    source_name: str
    labels: Labels | None
    values: "csr_array"

    def __len__(self) -> int:
        return self.values.shape[0]

    def summarize_schema(self, rows: IndexArray) -> LibsvmSummary:
        return LibsvmSummary(
            has_index_zero=not self.values.indices.all(), last_index=self.values.shape[1] - 1
        )


class LibsvmSchema(MatrixSchema):
    """The range of feature indices. Higher indices, which no training file has, are dropped."""

    summary_type = LibsvmSummary

    first_index: Annotated[int, stored_as("first_index")]
    last_index: Annotated[int, stored_as("last_index")]

    @classmethod
    def merge(cls, summaries: Mapping[str, LibsvmSummary]) -> tuple[Self, list[str]]:
        zero_based = {
            worker: summary for worker, summary in summaries.items() if summary.has_index_zero
        }
        first_index = int(not zero_based)
        last_index = max(summary.last_index for summary in summaries.values())
        if last_index < first_index:
            raise InputError("No row has a feature; write each line as 'label index:value …'.")
        warnings = []
        if zero_based and all(
            summary.last_index == last_index - 1 for summary in zero_based.values()
        ):
            warnings.append(
                f"All files are read as zero-based, because {min(zero_based)} has index 0; other "
                f"files end at index {last_index} rather than {last_index - 1}, so check that "
                "they are not one-based."
            )
        return cls(first_index=first_index, last_index=last_index), warnings

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.last_index + 1 - self.first_index,)

    def estimate_values_per_row(self, records: LibsvmRecords) -> float:
        return records.values.nnz / max(1, len(records))

    def build_matrix(self, subset: Subset[LibsvmRecords]) -> "csr_array":
        values = subset.records.values[subset.rows]
        if self.first_index and not values.indices.all():
            raise InputError(
                f"{subset.records.source_name} has index 0, but the training files are one-based; "
                "use the same feature indices in every file."
            )
        column_count = max(values.shape[1], self.last_index + 1)
        csr_arrays = (values.data, values.indices, values.indptr)
        padded = type(values)(csr_arrays, shape=(len(subset.rows), column_count))
        return padded[:, self.first_index : self.last_index + 1]


class _LineReader(io.RawIOBase):
    """Feeds data lines to scikit-learn and tracks the line number, which its errors omit."""

    def __init__(self, path: Path, labeled: bool) -> None:
        self.path = path
        self.labeled = labeled
        self.line_number = 0
        self.line = b""

    def read(self, size: int = -1) -> bytes:
        return b"".join(self)

    def __iter__(self) -> Iterator[bytes]:
        for line_number, line in enumerate(iter_lines(self.path), 1):
            self.line_number, self.line = line_number, line
            if tokens := line.partition(b"#")[0].split(None, 1):
                yield line if self.labeled or b":" not in tokens[0] else b"0 " + line

    def make_error(self, reason: str) -> InputError:
        """The error for the line that was read last."""
        excerpt = self.line.decode(errors="replace").strip()
        excerpt = excerpt if len(excerpt) <= 60 else excerpt[:60] + "…"
        return InputError(f"{self.path}, line {self.line_number} ({excerpt!r}) {reason}.")

    def make_row_error(self, row: int, reason: str) -> InputError:
        """The error for the line of the row with index `row`."""
        next(islice(self, row, None))
        return self.make_error(reason)


def read_libsvm(path: Path, labeled: bool = True) -> LibsvmRecords:
    """Read a plain, .gz or .bz2 file. Unless `labeled`, its lines need not start with a label."""
    from scipy.sparse import csr_array
    from sklearn.datasets import load_svmlight_file

    lines = _LineReader(path, labeled)
    index_limit_reason = f"has an index above the limit of {MAX_FEATURES:,}; correct or renumber it"
    try:
        values, labels = load_svmlight_file(lines, zero_based=True)
    except InputError:
        raise
    except OverflowError as error:
        raise lines.make_error(index_limit_reason) from error
    except ValueError as error:
        raise lines.make_error(
            "is not valid LIBSVM; write 'label index:value …' in plain numbers with ascending "
            "indices, or use the extension .csv for a table"
        ) from error

    for is_invalid, reason in [
        (values.indices > MAX_FEATURES, index_limit_reason),
        (
            ~(np.abs(values.data) <= MAX_ABS_VALUE),
            f"has a value that is not a number within ±{MAX_ABS_VALUE:g}; correct or remove it",
        ),
    ]:
        if is_invalid.any():
            row = np.searchsorted(values.indptr, is_invalid.argmax(), side="right") - 1
            raise lines.make_row_error(int(row), reason)
    if labeled and not (is_finite := np.isfinite(labels)).all():
        raise lines.make_row_error(
            int(is_finite.argmin()), "has a label that is not finite; correct it"
        )
    return LibsvmRecords(
        str(path), Labels.from_numbers(labels) if labeled else None, csr_array(values)
    )
