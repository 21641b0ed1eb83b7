"""Matches a stand-alone peer's run directory to its bundle, and archives a run that differs."""

import logging
from dataclasses import replace
from hashlib import sha256
from itertools import count
from pathlib import Path

from flower_dsgdam.atomic_files import make_write_error
from flower_dsgdam.config.fingerprint import Fingerprint, find_differences
from flower_dsgdam.config.options import RunConfig, Scope
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.bundle import Bundle
from flower_dsgdam.storage.json_files import read_json, write_json
from flower_dsgdam.storage.origin import ORIGIN_FILE, OriginSchema
from flower_dsgdam.storage.run_directory import PID_FILE, RunDirectory
from flower_dsgdam.training.run_spec import RunSpec, compute_graph_digest

log = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "earlier"


def prepare_run_directory(
    spec: RunSpec, bundle: Bundle, bundle_directory: Path, directory: RunDirectory
) -> None:
    """Assign the locked `directory` to this bundle's run. Another run moves to `earlier/N`."""
    path, origin = directory.path / ORIGIN_FILE, _build_origin(bundle, bundle_directory)
    if path.exists():
        stored = OriginSchema.parse(read_json(path), path)
        if stored.peer_name != origin.peer_name:
            raise InputError(
                f"{directory.path} holds the run of {stored.peer_name}; give {origin.peer_name} "
                "its own run directory."
            )
        if not (changed_keys := _find_changed_keys(spec, origin, stored, directory)):
            return
        _archive_run(directory.path, changed_keys)
    else:
        directory.check_empty()
    write_json(path, origin.to_stored())


def _build_origin(bundle: Bundle, bundle_directory: Path) -> OriginSchema:
    """It has the options as the bundle states them, so that moving the bundle changes nothing."""
    options = bundle.peer.options

    def compute_code_digest(key: str) -> str | None:
        file = bundle_directory / options.get(key, "").rpartition(":")[0]
        return sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else None

    origin = OriginSchema(
        format_version=1,
        peer_name=bundle.peer.name,
        run_id=bundle.peer.run_id,
        graph_digest=compute_graph_digest(bundle.topology),
        problem_code_digest=compute_code_digest("problem"),
        algorithm_code_digest=compute_code_digest("algorithm"),
        options={key: options[key] for key in options if Scope.RESUME in RunConfig.get_scope(key)},
    )
    # Storing drops a hyperparameter that has the name of one of the file's own keys.
    return OriginSchema.from_stored(origin.to_stored())


def _find_changed_keys(
    spec: RunSpec, origin: OriginSchema, stored: OriginSchema, directory: RunDirectory
) -> list[str]:
    fingerprint = replace(
        Fingerprint.from_stored(origin.options, origin.graph_digest),
        shared_fields=spec.compute_fingerprint().shared_fields,
    )
    stored_fingerprint = directory.read_fingerprint(stored.options, stored.graph_digest)
    differences = fingerprint.find_resume_differences(stored_fingerprint)
    differences += find_differences(stored.get_identifiers(), origin.get_identifiers())
    return sorted({difference.key for difference in differences})


def _archive_run(directory: Path, changed_keys: list[str]) -> None:
    kept_names = (ORIGIN_FILE, ARCHIVE_DIRECTORY, PID_FILE)
    paths = [path for path in directory.iterdir() if path.name not in kept_names]
    if not paths:
        return
    candidates = (directory / ARCHIVE_DIRECTORY / str(index) for index in count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    try:
        archive.mkdir(parents=True)
        for path in paths:
            path.rename(archive / path.name)
    except OSError as error:
        raise make_write_error(archive, error) from error
    log.warning(
        "Starting a new run, because %s changed. Archived run directory: %s",
        ", ".join(changed_keys),
        archive,
    )
