"""Canonical forms of labels, categories and column names."""

import math
import unicodedata

POSITIVE_STRINGS = frozenset({"yes", "y", "true", "t", "positive", "pos", "+"})
NEGATIVE_STRINGS = frozenset({"no", "n", "false", "f", "negative", "neg", "-"})


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def format_number(number: float) -> str:
    """Format 1, 1.0 and +1 identically."""
    return str(int(number)) if number.is_integer() else repr(number)


def parse_number(text: str) -> float | None:
    """The finite number that `text` represents, or None."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
