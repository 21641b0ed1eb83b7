"""docs/options.md matches the code. A failure shows the expected table row."""

import re
from pathlib import Path
from typing import get_args

import pytest

import flower_dsgdam
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.configuration import get_hyperparameter_types
from flower_dsgdam.cli.app import app
from flower_dsgdam.config.options import OPTIONS, RunConfig, to_kebab_case
from flower_dsgdam.data import BUILTIN_DATASETS
from flower_dsgdam.models.builtin import MODELS
from flower_dsgdam.problems import PROBLEMS
from flower_dsgdam.topology import GENERATORS

PAGE = (Path(__file__).parents[2] / "docs/options.md").read_text()


def get_table_rows(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("| `")]


def format_option_row(name):
    field = RunConfig.model_fields[name]
    default = "" if str(field.default) in ("None", "()", "False") else f"`{field.default}`"
    return f"| `{to_kebab_case(name)}` | {default} | {field.description} |"


def format_hyperparameter_row(name, component_class):
    types = get_hyperparameter_types(component_class)
    base_keys = [key for key in types if key[:-2] not in types]
    cells = ", ".join(f"`{to_kebab_case(key)}`" + "*" * (f"{key}_x" in types) for key in base_keys)
    return f"| `{name}` | {cells} |"


def test_options_table_matches_run_config():
    assert get_table_rows("Options") == [format_option_row(name) for name in OPTIONS]


@pytest.mark.parametrize(
    ("option", "choices"),
    {
        "algorithm": METHODS,
        "problem": PROBLEMS,
        "model": MODELS,
        "topology": GENERATORS,
        "data": BUILTIN_DATASETS,
        "partition": get_args(RunConfig.model_fields["partition"].annotation),
    }.items(),
)
def test_option_help_lists_every_choice(option, choices):
    """The help text hardcodes the choices, because importing them would slow down `--help`."""
    assert set(choices) <= set(re.findall(r"[\w.-]*\w", RunConfig.model_fields[option].description))


def test_hyperparameter_table_matches_methods_and_problems():
    expected = [format_hyperparameter_row(*pair) for pair in (METHODS | PROBLEMS).items()]
    assert get_table_rows("Hyperparameters of methods and problems") == expected


@pytest.mark.parametrize("name", flower_dsgdam.__all__)
def test_export_has_docstring_and_is_listed(name):
    assert getattr(flower_dsgdam, name).__doc__
    assert any(f"`{name}" in line for line in get_table_rows("Python"))


def test_commands_table_matches_cli():
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    names |= {group.name for group in app.registered_groups}
    assert {line.split("`")[1].split()[0] for line in get_table_rows("Commands")} == names
