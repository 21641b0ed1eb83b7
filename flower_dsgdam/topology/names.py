"""Worker names, which are also used as directory names, host names and certificate subjects."""

import re
from collections.abc import Iterable

from flower_dsgdam.errors import InputError

_DNS_LABEL = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")


def check_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` in lower case. Each must be a DNS label, and unique ignoring case."""
    original_names: dict[str, str] = {}
    for name in names:
        if not _DNS_LABEL.fullmatch(name):
            raise InputError(
                f"A worker name must be a DNS label, got {name[:70]!r}; use up to 63 letters, "
                "digits and inner hyphens, as in 'clinic-3'."
            )
        if (normalized := name.lower()) in original_names:
            raise InputError(
                f"Two workers are named '{original_names[normalized]}' and '{name}'; "
                "use names that are unique ignoring case."
            )
        original_names[normalized] = name
    return tuple(original_names)


def make_default_names(worker_count: int) -> tuple[str, ...]:
    """`worker-0`, `worker-1`, …, zero-padded so that they sort by index."""
    digit_count = len(str(worker_count - 1))
    return tuple(f"worker-{index:0{digit_count}}" for index in range(worker_count))
