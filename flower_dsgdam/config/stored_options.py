"""Options as `settings.toml`, `peer.toml` and `origin.json` store them.

A Python object cannot be stored, so its option holds a marker: `data = "<object: tuple>"`. Whatever
reads the file then either gets the object again from the caller, or rejects the marker.
"""

import re
from collections.abc import Mapping
from typing import Any

from flower_dsgdam.errors import InputError

IMPLICIT_DEFAULTS: dict[str, Any] = {}
"""The value of each option in a stored file that omits it, by kebab-case key.

List an option here, with its previous behavior, when its default changes the results of stored
runs. From then on that option needs a default other than None, so that new files never omit it.
"""

OBJECT_OPTIONS = ("data", "test", "problem", "model", "algorithm", "topology")
"""Options that also take a Python object."""
_MARKER_PATTERN = re.compile(r"<object: (.*)>", re.DOTALL)


def migrate_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The options that give the stored run in this release."""
    return IMPLICIT_DEFAULTS | dict(stored)


def format_markers(objects: Mapping[str, str]) -> dict[str, str]:
    """A marker for each option in `objects`, which maps options to descriptions."""
    return {key: f"<object: {description}>" for key, description in objects.items()}


def parse_markers(options: Mapping[str, Any]) -> dict[str, str]:
    """The inverse of `format_markers`. Other values are skipped."""
    return {
        key: match[1]
        for key in OBJECT_OPTIONS
        if isinstance(value := options.get(key), str)
        and (match := _MARKER_PATTERN.fullmatch(value))
    }


def reject_markers(options: Mapping[str, Any]) -> None:
    if objects := parse_markers(options):
        arguments = ", ".join(f"{key}={description}" for key, description in objects.items())
        raise InputError(
            f"The stored run was given Python objects that its files do not contain ({arguments}); "
            f"pass {' and '.join(objects)} again, from Python."
        )
