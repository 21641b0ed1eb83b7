"""Formats the fields of a method and a problem, and other Python objects, for the fingerprint."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from numbers import Real
from pathlib import PurePath
from typing import Any
from zlib import crc32

from torch import nn

from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.configuration import get_declared_defaults
from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.algorithms.oracle import Pair
from flower_dsgdam.config.options import OPTIONS, to_kebab_case
from flower_dsgdam.problems import PROBLEMS, Problem


def format_method_fields(
    method_class: type[Method[Any]], overrides: Mapping[str, Any]
) -> dict[str, str]:
    """The overrides, and the defaults of a user's class. Other defaults depend on the data."""
    declared = {} if method_class in METHODS.values() else get_declared_defaults(method_class)
    defaults = {f"default_{key}": value for key, value in declared.items() if key not in overrides}
    return _format_values({**defaults, **overrides})


def format_problem_fields(problem: Problem) -> dict[str, str]:
    """The dataclass fields, except those with `compare=False` or `init=False`."""
    declared: tuple[Field[Any], ...] = fields(problem) if is_dataclass(problem) else ()
    values = {
        field.name: getattr(problem, field.name, None)
        for field in declared
        if field.compare and field.init
    }
    # `Robust(radius=1)` equals `--radius 1`, which is parsed as a float.
    for field in declared:
        if field.type in (float, "float") and isinstance(values.get(field.name), int):
            values[field.name] = float(getattr(problem, field.name))
    # A field must not hide the option of the same name, such as `seed`. `model` sets its field.
    reserved = {*OPTIONS, "graph", "run"} - {"model"}
    return _format_values(
        {f"problem.{name}" if name in reserved else name: value for name, value in values.items()}
    )


def format_problem_attributes(problem: Problem) -> dict[str, str]:
    """The public instance attributes that are not dataclass fields.

    An empty list or dict is left out: a run may fill it, as a log or a cache.
    """
    excluded = {"population", *getattr(problem, "__dataclass_fields__", ())}
    return {
        f"problem.{name}": format_value(value)
        for name, value in vars(problem).items()
        if name not in excluded
        and not name.startswith("_")
        and not (isinstance(value, list | dict) and not value)
    }


def describe_object(value: object) -> str | None:
    """The text of an object's marker, or None if a name reproduces the object."""
    if isinstance(value, type):
        return None
    if not isinstance(value, Problem):
        return type(value).__name__
    actual, name = format_problem_fields(value), type(value).__name__
    if type(value) not in PROBLEMS.values():
        return None if _has_only_defaults(value) else f"{name}(...)"
    defaults = format_problem_fields(type(value)())
    changes = [f"{key}={text}" for key, text in actual.items() if text != defaults[key]]
    return f"{name}({', '.join(changes)})" if changes else None


def _has_only_defaults(problem: Problem) -> bool:
    """Whether importing and instantiating its class gives the same problem."""
    declared: tuple[Field[Any], ...] = fields(problem) if is_dataclass(problem) else ()
    defaults = {field.name: field.default for field in declared}
    return "<locals>" not in type(problem).__qualname__ and all(
        value is defaults.get(name, MISSING) for name, value in vars(problem).items()
    )


def format_value(value: object) -> str:
    """Text that is equal for equal values in any process. Of a tensor, it has only the type."""
    if isinstance(value, str | Real | PurePath | Enum | None):
        return str(value)
    if isinstance(value, Pair):
        return format_value((value.x, value.y))
    if isinstance(value, tuple | list | dict):
        elements = sorted(value.items(), key=str) if isinstance(value, dict) else value
        text = ", ".join(map(format_value, elements))
        return f"[{text}]" if len(text) <= 60 else f"{len(value)} values #{_compute_checksum(text)}"
    if isinstance(value, nn.Module):
        # The trainer compares the shapes, with a more specific error.
        layer_types = [type(layer).__name__ for layer in value.modules()]
        return f"{layer_types[0]} #{_compute_checksum(' '.join(layer_types))}"
    return type(value).__name__


def _compute_checksum(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')):08x}"


def _format_values(values: Mapping[str, object]) -> dict[str, str]:
    return {to_kebab_case(name): format_value(value) for name, value in values.items()}
