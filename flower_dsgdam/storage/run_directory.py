"""The files of one run, and the lock that gives one process the right to write them."""

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tomli_w

from flower_dsgdam.atomic_files import make_write_error, write_atomically
from flower_dsgdam.config.fingerprint import Fingerprint
from flower_dsgdam.config.options import read_options
from flower_dsgdam.config.stored_options import format_markers, migrate_options
from flower_dsgdam.errors import InputError
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.json_files import read_json, write_json
from flower_dsgdam.storage.metric_specs import write_metric_specs
from flower_dsgdam.storage.metrics_log import METRICS_FILE, MetricsLog
from flower_dsgdam.storage.saved_model import DUAL_FILE, MODEL_FILE
from flower_dsgdam.storage.summary import SUMMARY_FILE, RunSummary, read_summary
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.topology import Topology

SETTINGS_FILE, TOPOLOGY_FILE, FIELDS_FILE = "settings.toml", "topology.json", "fields.json"
PID_FILE = "pid"
CHECKPOINTS_DIRECTORY, PEERS_DIRECTORY = "checkpoints", "peers"


class ResolvedFieldsSchema(Schema):
    """The parts of a fingerprint that are not options."""

    format_version: Literal[1] = stored_as("format")
    shared: Mapping[str, str] = stored_as("shared")
    local: Mapping[str, str] = stored_as("local")


@dataclass(frozen=True)
class RunResult:
    summary: RunSummary
    model: TensorFile | None = None
    """The mean over the workers. None if the run failed."""
    dual: TensorFile | None = None


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    def is_empty(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir()))

    def check_empty(self) -> None:
        if not self.is_empty():
            raise InputError(
                f"{self.path} is not empty; set out to another directory, or resume its run."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, and exclude other processes from it.

        On exit, the directories that this call created are removed if they are still empty.
        """
        if self.path.is_file():
            self.check_empty()
        try:
            created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(str(make_write_error(self.path, error))) from error
        try:
            self._acquire_lock(descriptor)
            try:
                yield
            finally:
                with suppress(OSError):
                    for path in created:
                        path.rmdir()
        finally:
            os.close(descriptor)

    def _acquire_lock(self, descriptor: int) -> None:
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous owner may have removed the directory since it was opened.
            if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                return
        raise InputError(
            f"Another process is running in {self.path}; stop it, or set out to another directory."
        )

    def write_pid(self) -> None:
        write_atomically(self.path / PID_FILE, f"{os.getpid()}\n")

    def get_lock_owner_pid(self) -> int | None:
        """The ID of the peer process that holds the lock, if there is one."""
        with suppress(OSError, ValueError):
            pid = int((self.path / PID_FILE).read_text())
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return pid
            finally:
                os.close(descriptor)
        return None

    def write_config(
        self, fingerprint: Fingerprint, topology: Topology, metric_specs: Sequence[MetricSpec]
    ) -> None:
        """Also deletes a previous summary, which no longer describes the run."""
        options = fingerprint.config.to_options() | format_markers(fingerprint.objects)
        options = {key: value for key, value in options.items() if key not in ("out", "resume")}
        fields = ResolvedFieldsSchema(
            format_version=1, shared=fingerprint.shared_fields, local=fingerprint.local_fields
        )
        write_atomically(self.path / TOPOLOGY_FILE, topology.to_json())
        write_atomically(self.path / SETTINGS_FILE, tomli_w.dumps(options))
        write_json(self.path / FIELDS_FILE, fields.to_stored())
        write_metric_specs(self.path, metric_specs)
        (self.path / SUMMARY_FILE).unlink(missing_ok=True)

    def has_config(self) -> bool:
        return (self.path / SETTINGS_FILE).exists() and (self.path / TOPOLOGY_FILE).exists()

    def read_options(self) -> dict[str, Any]:
        """The migrated options of the run, with their markers."""
        return migrate_options(read_options(self.path / SETTINGS_FILE))

    def read_topology(self) -> Topology:
        return Topology.from_json((self.path / TOPOLOGY_FILE).read_bytes())

    def read_fingerprint(self, options: Mapping[str, Any], graph_digest: str) -> Fingerprint:
        """The fingerprint of the stored `options` and graph, with this directory's fields."""
        fingerprint, path = Fingerprint.from_stored(options, graph_digest), self.path / FIELDS_FILE
        if not path.exists():
            return replace(fingerprint, records_objects=False)
        fields = ResolvedFieldsSchema.parse(read_json(path), path)
        return replace(fingerprint, shared_fields=fields.shared, local_fields=fields.local)

    def open_metrics_log(self) -> MetricsLog:
        return MetricsLog(self.path / METRICS_FILE)

    def write_result(self, result: RunResult) -> None:
        """Writes the summary last, so that its presence means that all files are complete."""
        if result.model and result.dual:
            result.model.write(self.path / MODEL_FILE, "model")
            result.dual.write(self.path / DUAL_FILE, "dual")
        write_json(self.path / SUMMARY_FILE, result.summary.to_stored())

    def read_summary(self) -> RunSummary | None:
        return read_summary(self.path)

    def read_result(self) -> RunResult | None:
        if (summary := self.read_summary()) is None:
            return None
        if summary.failed:
            return RunResult(summary)
        model, dual = self.path / MODEL_FILE, self.path / DUAL_FILE
        return RunResult(summary, TensorFile.read(model, "model"), TensorFile.read(dual, "dual"))
