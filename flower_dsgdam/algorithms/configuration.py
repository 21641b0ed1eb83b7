"""Converts flat hyperparameters, such as `gamma` and `step-size-y`, to dataclass fields."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from inspect import get_annotations
from itertools import product
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from flower_dsgdam.algorithms.method import Advice, Method
from flower_dsgdam.algorithms.oracle import BatchSize, Pair
from flower_dsgdam.config.options import (
    OPTIONS,
    BatchSizeOption,
    format_validation_error,
    to_kebab_case,
)
from flower_dsgdam.errors import InputError

VARIABLE_SUFFIXES = ("_x", "_y")
_VALIDATION_TYPES: dict[Any, Any] = {
    Pair: FiniteFloat,
    float: FiniteFloat,
    BatchSize: BatchSizeOption,
    BatchSize | None: Annotated[BatchSizeOption, None],
}
"""The type that validates a user's value, where it is stricter than the field's annotation."""


def get_hyperparameter_types(owner: type) -> dict[str, Any]:
    """The type of each hyperparameter of a method class or problem class."""
    if not is_dataclass(owner):
        return {}
    hints = get_type_hints(owner)
    types = {field.name: hints[field.name] for field in fields(owner) if field.name != "model"}
    types |= dict.fromkeys(getattr(owner, "step_aliases", ()), Pair)
    for name in [name for name, annotation in types.items() if annotation is Pair]:
        types |= {name + suffix: float for suffix in VARIABLE_SUFFIXES}
    return types


def validate_method_class(method_class: type[Method[Any]]) -> None:
    """Reject a user's method that is abstract, or whose hyperparameters cannot be set."""
    name = method_class.__name__
    if missing := sorted(method_class.__abstractmethods__):
        raise InputError(f"The method {name} has no {missing[0]}(); define it.")
    if get_annotations(method_class) and "__dataclass_fields__" not in vars(method_class):
        raise InputError(
            f"The method {name} declares fields but is not a dataclass; put "
            "@dataclass(frozen=True, kw_only=True) above it."
        )
    if conflicts := [field.name for field in fields(method_class) if field.name in OPTIONS]:
        raise InputError(
            f"The field '{conflicts[0]}' of {name} has the name of a run option; rename it."
        )


def parse_overrides(owner: type, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """The `hyperparameters` that the class `owner` declares, converted to their types."""
    overrides = {}
    for name, annotation in get_hyperparameter_types(owner).items():
        if name not in hyperparameters:
            continue
        key, value = to_kebab_case(name), hyperparameters[name]
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise InputError(f"'{key}' is not a boolean flag, got {value}; give it a value.")
        adapter = TypeAdapter(_VALIDATION_TYPES.get(annotation, annotation))
        try:
            overrides[name] = adapter.validate_python(value)
        except ValidationError as error:
            raise format_validation_error(error, key) from None
    return overrides


def get_step_size_keys(method_class: type[Method[Any]], overrides: Mapping[str, Any]) -> list[str]:
    """Which of `step_size` and its aliases `overrides` sets."""
    return [
        name
        for name in ("step_size", *method_class.step_aliases)
        if any(name + suffix in overrides for suffix in ("", *VARIABLE_SUFFIXES))
    ]


def get_declared_defaults(method_class: type[Method[Any]]) -> dict[str, Any]:
    return {
        field.name: field.default for field in fields(method_class) if field.default is not MISSING
    }


def build_method(
    method_class: type[Method[Any]],
    overrides: Mapping[str, Any],
    use_paper_preset: bool,
    advice: Advice,
    rollback_count: int,
) -> Method[Any]:
    """`overrides` take precedence over the preset, and the preset over the method's defaults."""
    if len(step_size_keys := get_step_size_keys(method_class, overrides)) > 1:
        keys = " and ".join(map(to_kebab_case, step_size_keys))
        raise InputError(f"{keys} both set the step size; give only one.")
    types = get_hyperparameter_types(method_class)
    pair_names = {name for name, annotation in types.items() if annotation is Pair}

    declared = get_declared_defaults(method_class)
    defaults = declared | Method.defaults(advice) | method_class.defaults(advice)
    if "step_size" in declared:  # It takes precedence over the estimated one.
        defaults["step_size"] = declared["step_size"]
    values = _expand_pairs(defaults, pair_names)
    for suffix in VARIABLE_SUFFIXES:
        values[f"step_size{suffix}"] /= 2**rollback_count
    if use_paper_preset:
        values |= _expand_pairs(method_class.paper(advice), pair_names)
    flat_overrides = _expand_pairs(overrides, pair_names)
    for suffix, alias in product(VARIABLE_SUFFIXES, method_class.step_aliases):
        if f"step_size{suffix}" in flat_overrides:
            values.pop(alias + suffix, None)
    values = method_class.resolve_aliases(values | flat_overrides)

    for field in fields(method_class):
        component_keys = [field.name + suffix for suffix in VARIABLE_SUFFIXES]
        if field.name in pair_names and all(key in values for key in component_keys):
            values[field.name] = Pair(*map(values.pop, component_keys))
        elif field.name not in values and field.default_factory is MISSING:
            raise InputError(
                f"The method has no default for '{to_kebab_case(field.name)}'; set it."
            )
    method = method_class(**values)
    method.check(advice)
    return method


def flatten_hyperparameters(method: Method[Any]) -> dict[str, Any]:
    """A method's hyperparameters, under the keys of the command line."""
    values = {field.name: getattr(method, field.name) for field in fields(method)}
    pair_names = {name for name, value in values.items() if isinstance(value, Pair)}
    flat = _expand_pairs(values, pair_names)
    return {to_kebab_case(name): value for name, value in flat.items() if value is not None}


def _expand_pairs(values: Mapping[str, Any], pair_names: set[str]) -> dict[str, Any]:
    """Replace each pair `name` with `name_x` and `name_y`, unless `values` sets those itself."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if name in pair_names:
            pair = value if isinstance(value, Pair) else Pair(value, value)
            flat |= {f"{name}_x": pair.x, f"{name}_y": pair.y}
    return flat | {name: value for name, value in values.items() if name not in pair_names}
