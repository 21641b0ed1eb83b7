"""Line iteration over plain or compressed text files."""

import bz2
import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from flower_dsgdam.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".bz2")


def iter_lines(path: Path) -> Iterator[bytes]:
    """Yield each line, with its line ending normalized to LF and without a byte-order mark."""
    suffix = path.suffix.lower()
    opener = gzip.open if suffix == ".gz" else bz2.open if suffix == ".bz2" else open
    try:
        # Latin-1 maps bytes one to one: text mode is only used for universal newlines.
        with opener(path, "rt", encoding="latin-1") as file:
            for line in file:
                yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8)
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or corrupt; copy it again.") from error
