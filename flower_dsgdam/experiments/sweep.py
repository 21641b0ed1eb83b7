"""Expands a comparison file into panels, curves and the run options of each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from flower_dsgdam.algorithms.configuration import VARIABLE_SUFFIXES
from flower_dsgdam.config.options import (
    CoercedStr,
    RunConfig,
    StrictModel,
    resolve_paths,
    to_kebab_case,
)
from flower_dsgdam.errors import InputError

Options = dict[str, Any]

DEFAULT_ALGORITHM = RunConfig.model_fields["algorithm"].default
LIST_OPTIONS = ("ignore", "faults")
"""Options whose value is a list. A list of lists sweeps them."""
TOP_LEVEL_KEYS = ("out", "seed", "seeds", "metric", "panel")
MAX_SEEDS = 1000


def _wrap_single_table(value: object) -> object:
    return [value] if isinstance(value, Mapping) else value


Tables = Annotated[list[Options], BeforeValidator(_wrap_single_table)]


class SweepConfig(StrictModel):
    """The keys of a comparison that are not run options."""

    title: CoercedStr = "Comparison"
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = 1
    metric: str | None = None
    out: CoercedStr | None = None
    panel: Tables = Field(default_factory=list)
    curve: Tables = Field(default_factory=list)


@dataclass(frozen=True)
class SweepEntry:
    """One curve of one panel."""

    panel: str
    label: str
    candidates: dict[str, Options]
    """The run options for each combination in `tune`, by label. Without `tune`, there is one."""

    @property
    def is_tuned(self) -> bool:
        return len(self.candidates) > 1


def expand_sweep(
    options: Options, base_directory: Path, overrides: Options
) -> tuple[SweepConfig, list[SweepEntry]]:
    """Paths in `options` are relative to `base_directory`. `overrides` apply to every entry."""
    shared_options, overrides = _normalize_keys(options), _normalize_keys(overrides)
    for plural_key in shared_options.keys() & {"curves", "panels"}:
        raise InputError(f"There is no key '{plural_key}'; did you mean '{plural_key[:-1]}'?")
    config = SweepConfig.validate_options(
        {
            key: table.pop(key)
            for table in (shared_options, overrides)
            for key in SweepConfig.model_fields
            if key in table
        }
    )
    panels = list(_expand_panels(config, overrides))
    titles = _make_labels([panel for panel, _ in panels], "title")
    entries = []
    for title, (panel, curve_tables) in zip(titles, panels, strict=True):
        panel = {key: value for key, value in panel.items() if key != "title"}
        # If an override is a list that `_expand_panels` has swept, use this panel's element.
        panel_overrides = {key: panel.get(key, value) for key, value in overrides.items()}
        curves: list[Options] = []
        for table in map(_normalize_keys, curve_tables):
            _reject_top_level_keys(table, "curve")
            curves += _expand_grid(_merge_options(shared_options, panel, table, panel_overrides))
        for label, curve in zip(_make_labels(curves, "name"), curves, strict=True):
            candidates = _expand_candidates(curve, base_directory, panel_overrides)
            entries.append(SweepEntry(title, label, candidates))
    return config, entries


def _expand_panels(
    config: SweepConfig, overrides: Options
) -> Iterator[tuple[Options, list[Options]]]:
    """The options of each panel, with its unexpanded curve tables."""
    for table in map(_normalize_keys, config.panel or [{}]):
        curve_tables = SweepConfig.validate_options(
            {"curve": table.pop("curve", config.curve)}
        ).curve
        table = _merge_options(
            table, {key: overrides[key] for key in table.keys() & overrides.keys()}
        )
        _reject_top_level_keys(table, "panel")
        for panel in _expand_grid(table):
            yield panel, curve_tables or [{}]


def _normalize_keys(table: Mapping[str, Any]) -> Options:
    return {to_kebab_case(key): value for key, value in table.items() if value is not None}


def _reject_top_level_keys(table: Options, table_name: str) -> None:
    for key in TOP_LEVEL_KEYS:
        if key in table:
            raise InputError(
                f"A {table_name} cannot have the key '{key}'; move it to the file's top level."
            )


def _merge_options(*layers: Options) -> Options:
    """Later layers take precedence.

    A fixed or tuned key, such as `gamma`, also replaces an earlier `gamma-x` or `gamma-y`.
    """
    options: Options = {}
    tune: Options = {}
    for layer in layers:
        layer_tune = _parse_tune_table(layer)
        replaced_keys = {
            key + to_kebab_case(suffix)
            for key in layer | layer_tune
            for suffix in ("", *VARIABLE_SUFFIXES)
        }
        options = {key: value for key, value in options.items() if key not in replaced_keys} | layer
        tune = {key: value for key, value in tune.items() if key not in replaced_keys} | layer_tune
    return options | {"tune": tune} if "tune" in options else options


def _parse_tune_table(table: Options) -> Options:
    tune = table.get("tune", {})
    if not isinstance(tune, Mapping) or not all(isinstance(value, list) for value in tune.values()):
        raise InputError(
            f"tune must map options to lists of values, got {tune!r}; "
            "write it as tune.step-size = [0.01, 0.1]."
        )
    normalized_tune = _normalize_keys(tune)
    _reject_top_level_keys(normalized_tune, "tune table")
    return normalized_tune


def _is_sweep(key: str, value: object) -> bool:
    if not isinstance(value, list):
        return False
    if key in LIST_OPTIONS:
        return bool(value) and all(isinstance(element, list) for element in value)
    # In Python, a list of tensors or Datasets has one element for each worker.
    return key not in ("data", "test") or all(isinstance(element, str | Path) for element in value)


def _expand_grid(table: Options) -> Iterator[Options]:
    """A table for each element of the Cartesian product of the swept values."""
    sweeps = {key: values for key, values in table.items() if _is_sweep(key, values)}
    for key, values in sweeps.items():
        if not values:
            raise InputError(f"{key} must list at least one value, got [].")
    return (table | dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values()))


def _expand_candidates(
    curve: Options, base_directory: Path, overrides: Options
) -> dict[str, Options]:
    fixed_options = {key: value for key, value in curve.items() if key not in ("name", "tune")}
    if "resume" in fixed_options:
        raise InputError(
            "A comparison cannot be resumed; remove resume, and set out to a new directory."
        )
    trials = list(_expand_grid(_parse_tune_table(curve)))
    labels = _make_unique(
        [", ".join(_format_option(*item) for item in trial.items()) for trial in trials]
    )
    # Paths in `overrides` are relative to the working directory, not to `base_directory`.
    overridden_options = {key: fixed_options[key] for key in overrides if key in fixed_options}
    return {
        label: resolve_paths(fixed_options | trial, base_directory) | overridden_options
        for label, trial in zip(labels, trials, strict=True)
    }


def _make_labels(tables: Sequence[Options], label_key: Literal["title", "name"]) -> list[str]:
    """A unique label for each panel (`title`) or each curve (`name`).

    The prefix is `table[label_key]`, or else a curve's algorithm. It is followed by the options
    that differ between the tables with that prefix.
    """
    is_curve = label_key == "name"
    formatted_tables = [
        {key: _format_value(value) for key, value in table.items() if key != "tune"}
        for table in tables
    ]
    algorithms = [table.get("algorithm", DEFAULT_ALGORITHM) for table in formatted_tables]
    # A sweep over the hyperparameters of one algorithm omits that algorithm's name.
    shows_algorithm = is_curve and (len(set(algorithms)) > 1 or len(tables) == 1)
    prefixes = [
        table.get(label_key, algorithm if shows_algorithm else "")
        for table, algorithm in zip(formatted_tables, algorithms, strict=True)
    ]
    tables_by_prefix = defaultdict(list)
    for prefix, table in zip(prefixes, formatted_tables, strict=True):
        tables_by_prefix[prefix].append(table)
    labels = []
    for prefix, table, algorithm in zip(prefixes, formatted_tables, algorithms, strict=True):
        shows_all_options = not is_curve and not prefix and len(tables) == 1
        formatted_options = [
            _format_option(key, value)
            for key, value in table.items()
            if shows_all_options
            or any(sibling.get(key) != value for sibling in tables_by_prefix[prefix])
        ]
        label = ", ".join(filter(None, [prefix, *formatted_options]))
        labels.append(label or (algorithm if is_curve else "All runs"))
    return _make_unique(labels)


def _make_unique(labels: Sequence[str]) -> list[str]:
    """Append ' (2)', ' (3)' and so on to repeated labels."""
    unique_labels: dict[str, None] = {}
    for label in labels:
        variants = (f"{label} ({index})" if index > 1 else label for index in count(1))
        unique_labels[next(variant for variant in variants if variant not in unique_labels)] = None
    return list(unique_labels)


def _format_option(key: str, value: object) -> str:
    if key == "topology":
        return f"{_format_value(value)} graph"
    return (
        _format_value(value)
        if key in ("data", "algorithm", "model")
        else f"{key} = {_format_value(value)}"
    )


def _format_value(value: object) -> str:
    if isinstance(value, str | Path):
        return str(value).rpartition(".py:")[2]
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, int | Mapping):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(getattr(value, "__name__", "") or getattr(value, "name", "") or type(value).__name__)
