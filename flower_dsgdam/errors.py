"""The two user-facing exceptions. A message is one sentence with the cause and the remedy."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_VALUES = 12


class InputError(ValueError):
    """An input file, a graph or an option is invalid. The command exits with status 2."""


class RunError(RuntimeError):
    """A run with valid input failed. The command exits with status 1."""


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of any `InputError` raised in the context."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error


def format_suggestion(value: str, valid_values: Iterable[str]) -> str:
    """The remedy for an unknown `value`: the closest match, or else the valid values."""
    choices = sorted(valid_values)
    if matches := get_close_matches(value, choices, n=1):
        return f"did you mean '{matches[0]}'?"
    suffix = ", …" if len(choices) > _MAX_LISTED_VALUES else ""
    return f"choose from {', '.join(choices[:_MAX_LISTED_VALUES])}{suffix}."


def format_list(names: Sequence[str], max_count: int = 4, separator: str = ", ") -> str:
    """Join the first `max_count` names, and count the omitted ones."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return separator.join(names[:max_count]) + suffix


def format_quoted_list(values: Sequence[str]) -> str:
    """`format_list` for user-supplied strings, which may contain commas and spaces."""
    return format_list([f"'{value}'" for value in values], max_count=_MAX_LISTED_VALUES)
