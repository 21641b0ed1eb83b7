"""Atomic file writes: a crash or a full disk leaves the previous file intact."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from flower_dsgdam.errors import RunError


@contextmanager
def atomic_replace(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path to write to. On success it is synced and renamed to `path`."""
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(mode)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise make_write_error(path, error) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Write `content` to `path` through `atomic_replace`."""
    with atomic_replace(path, mode) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def make_write_error(path: Path, error: OSError) -> RunError:
    """Convert the `OSError` of a failed write to a `RunError`."""
    return RunError(
        f"Cannot write {path} ({error.strerror or error}); "
        "free some space or use another directory."
    )
