"""The options of a new or resumed run of `simulate` or `launch`, and the checks on `out`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from flower_dsgdam.config.options import read_options, to_kebab_case
from flower_dsgdam.config.stored_options import migrate_options
from flower_dsgdam.errors import InputError, format_list
from flower_dsgdam.storage.run_directory import (
    CHECKPOINTS_DIRECTORY,
    PEERS_DIRECTORY,
    SETTINGS_FILE,
    RunDirectory,
)
from flower_dsgdam.training.run_spec import RunSpec, compute_graph_digest, resolve_run_spec

Command = Literal["simulate", "launch"]

STATE_DIRECTORIES: dict[Command, str] = {
    "simulate": CHECKPOINTS_DIRECTORY,
    "launch": PEERS_DIRECTORY,
}


def load_run_spec(experiment: str | Path | None, overrides: Mapping[str, Any]) -> RunSpec:
    """`overrides` take precedence over the `experiment` file, and that over a resumed run's."""
    options = _read_experiment(Path(experiment)) if experiment else {}
    options |= {to_kebab_case(key): value for key, value in overrides.items() if value is not None}
    if options.get("resume"):
        options = _require_stored_run(options.get("out")).read_options() | options
    return resolve_run_spec(options)


def check_output_directory(spec: RunSpec, command: Command, directory: RunDirectory) -> None:
    """Require an empty directory, or on a resume, one that holds the same run."""
    if not spec.config.resume:
        directory.check_empty()
        return
    path = _require_stored_run(directory.path).path
    for other_command, name in STATE_DIRECTORIES.items():
        if other_command != command and (path / name).exists():
            raise InputError(
                f"The run in {path} was started by {other_command}; resume it with that."
            )

    graph_digest = compute_graph_digest(directory.read_topology())
    stored = directory.read_fingerprint(directory.read_options(), graph_digest)
    if differences := spec.compute_fingerprint().find_resume_differences(stored):
        changes = [f"{key} from {expected} to {actual}" for key, expected, actual in differences]
        raise InputError(
            f"A resume of {path} cannot change {format_list(changes)}; restore the stored values, "
            "or start a new run with init."
        )
    if spec.config.steps < stored.config.steps:
        raise InputError(
            f"steps must be >= {stored.config.steps} to resume {path}, got {spec.config.steps}."
        )


def _read_experiment(path: Path) -> dict[str, Any]:
    options = {to_kebab_case(key): value for key, value in read_options(path).items()}
    is_stored_run = path.name == SETTINGS_FILE and RunDirectory(path.parent).has_config()
    return migrate_options(options) if is_stored_run else options


def _require_stored_run(out: str | Path | None) -> RunDirectory:
    if not out or not (directory := RunDirectory(out)).has_config():
        raise InputError(f"There is no run to resume in {out or 'out'}; set out to its directory.")
    return directory
