"""Generates the command-line options from `RunConfig`."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_dsgdam.config.options import OPTIONS, RunConfig, to_kebab_case
from flower_dsgdam.errors import InputError

HELP_PANELS = {
    "Data": ("data", "test", "label", "positive", "ignore", "partition", "concentration"),
    "Task": ("problem", "model", "algorithm", "preset", "steps", "batch_size", "seed"),
    "Workers": ("topology", "workers", "compress", "local_steps", "peer_timeout", "start_timeout"),
}
FILE_ONLY_OPTIONS = ("faults",)
HYPERPARAMETERS_HELP = (
    "Hyperparameters of the method and the problem are also options: --step-size, --eta, --beta, "
    "--beta-hat, --gamma, --rho-eta2 and more. Append -x or -y to set the value for only the "
    "primal or dual variable, as in --gamma-y 0."
)


def add_experiment_options(
    handler: Callable[[Path | None, dict[str, Any]], None],
) -> Callable[..., None]:
    """Build a command that calls `handler` with the experiment file and the specified options."""

    def run_command(arguments: list[str] | None, **options: Any) -> None:
        file, hyperparameters = _parse_arguments(arguments or [])
        overrides = {key: value for key, value in options.items() if value not in (None, False)}
        if file and overrides.get("resume") and file.is_dir():
            file, overrides["out"] = None, str(file)
        handler(file, overrides | hyperparameters)

    file_argument = typer.Argument(
        metavar="[EXPERIMENT.toml]", help="A file of options.", show_default=False
    )
    parameters = [_build_parameter("arguments", Annotated[list[str] | None, file_argument], None)]
    parameters += [_build_option(name) for name in OPTIONS if name not in FILE_ONLY_OPTIONS]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__doc__ = handler.__doc__
    return run_command


def _build_option(name: str) -> inspect.Parameter:
    field = RunConfig.model_fields[name]
    is_flag = field.annotation is bool
    option = typer.Option(
        f"--{to_kebab_case(name)}",
        help=field.description,
        metavar=" ",
        show_default=False
        if field.default in (None, (), False) and name != "seed"
        else str(field.default),
        rich_help_panel=next(
            (title for title, names in HELP_PANELS.items() if name in names), "Run"
        ),
    )
    # Values stay strings, so that `RunConfig` validates every source of options identically.
    value_type: Any = bool if is_flag else str | None
    return _build_parameter(name, Annotated[value_type, option], False if is_flag else None)


def _build_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _parse_arguments(arguments: Sequence[str]) -> tuple[Path | None, dict[str, str]]:
    """Split the unparsed arguments into the experiment file and the hyperparameters."""
    files, hyperparameters, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):
            files.append(argument)
            continue
        key, _, value = argument.lstrip("-").partition("=")
        hyperparameters[key] = value or next(remaining, "") or "nothing"
    if len(files) > 1:
        raise InputError(
            f"Unexpected argument '{files[1]}'; specify one experiment file, then options."
        )
    return Path(files[0]) if files else None, hyperparameters
