"""Selecting the reader for a path."""

from collections.abc import Collection
from pathlib import Path

from flower_dsgdam.data.formats.builtin_datasets import BUILTIN_DATASETS, load_builtin_dataset
from flower_dsgdam.data.formats.image_files import (
    IMAGE_SUFFIXES,
    read_image_directory,
    read_images,
    read_npz,
)
from flower_dsgdam.data.formats.libsvm import read_libsvm
from flower_dsgdam.data.formats.text import COMPRESSED_SUFFIXES
from flower_dsgdam.data.records import RawDataset
from flower_dsgdam.errors import InputError, format_suggestion

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".parquet", ".pq"})
SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xls", ".ods"})
IGNORED_FILE_NAMES = frozenset({"Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS"})


def get_builtin_name(path: Path) -> str | None:
    """The built-in dataset that `path` names. An existing file or directory takes precedence."""
    return str(path) if str(path) in BUILTIN_DATASETS and not path.exists() else None


def list_worker_files(path: Path) -> list[Path] | None:
    """The sorted per-worker files in `path`, or None if it is not a directory of such files."""
    if not path.is_dir():
        return None
    try:
        entries = sorted(
            entry
            for entry in path.iterdir()
            if not entry.name.startswith((".", "~$")) and entry.name not in IGNORED_FILE_NAMES
        )
    except OSError as error:
        raise _make_read_error(path, error) from error
    if not entries:
        raise InputError(f"The directory {path} is empty; add one file per worker.")
    if any(entry.is_dir() or entry.suffix.lower() in IMAGE_SUFFIXES for entry in entries):
        return None
    return entries


def read_path(
    path: Path,
    *,
    label: str | None = None,
    ignore: Collection[str] = (),
    selected_columns: Collection[str] | None = None,
    is_test: bool = False,
) -> RawDataset:
    """Read a file, an image directory or a built-in dataset.

    With `selected_columns`, no labels are read, and of a table only the columns with those
    normalized names. `is_test` selects the test split of a built-in image dataset.
    """
    labeled = selected_columns is None
    if name := get_builtin_name(path):
        return load_builtin_dataset(name, is_test)
    if not path.exists():
        remedy = "check the path."
        if str(path) == path.stem:
            suggestion = format_suggestion(path.name, BUILTIN_DATASETS)
            remedy = f"specify a path or a built-in dataset: {suggestion}"
        raise InputError(f"There is no file or directory {path}; {remedy}")
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return read_image_directory(path, labeled)
        if suffix in IMAGE_SUFFIXES:
            if labeled:
                raise InputError(
                    f"{path} is a single image; specify a directory of class directories."
                )
            return read_images([path], None, str(path))
        if suffix == ".npz":
            return read_npz(path, labeled)
        if suffix in SPREADSHEET_SUFFIXES:
            raise InputError(f"{path} is a spreadsheet; save it as CSV in UTF-8.")
        format_suffix = Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix
        # A .txt file may be LIBSVM or a table, and only a table has named columns.
        if format_suffix in TABLE_SUFFIXES or (
            format_suffix == ".txt" and (label or selected_columns)
        ):
            from flower_dsgdam.data.formats.table.reader import read_table

            return read_table(path, label, ignore, selected_columns)
        return read_libsvm(path, labeled)
    except OSError as error:
        raise _make_read_error(path, error) from error


def _make_read_error(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot read {path} ({error.strerror or error}); check the file and its permissions."
    )
