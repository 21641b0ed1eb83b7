"""Formats counts, durations and sizes. NaN stands for a missing value."""

import math

MISSING_VALUE = "–"


def pluralize(count: int, noun: str) -> str:
    """Such as '1 step' or '2 steps'."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Such as '4.1 s', '2 min 5 s' or '1 h 6 min'."""
    if math.isnan(seconds):
        return MISSING_VALUE
    if seconds < 120:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_count(count: float) -> str:
    """Such as '80,400' or '6.0 M'."""
    if math.isnan(count):
        return MISSING_VALUE
    return f"{count / 1e6:,.1f} M" if count >= 1e6 else f"{count:,.0f}"


def format_bytes(byte_count: float) -> str:
    """In decimal units, such as '1.29 MB'."""
    if math.isnan(byte_count):
        return MISSING_VALUE
    unit_index = sum(byte_count >= 999.5 * 1000**exponent for exponent in range(5))
    return f"{byte_count / 1000**unit_index:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[unit_index]}"
