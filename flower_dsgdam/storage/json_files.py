"""Reads and writes the JSON files of a run directory."""

import json
from pathlib import Path
from typing import Any

from flower_dsgdam.atomic_files import write_atomically
from flower_dsgdam.errors import InputError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({error}); restore it, or use another run directory."
        ) from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")
