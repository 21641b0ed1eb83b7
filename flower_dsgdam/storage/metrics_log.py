"""`metrics.jsonl`, which has a record for each evaluation. It does not import torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower_dsgdam.atomic_files import make_write_error, write_atomically
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.summary import SUMMARY_KEYS

METRICS_FILE = "metrics.jsonl"

MetricsRecord = dict[str, Any]
"""`step`, the problem's metrics, and the stored keys of `DiagnosticsSchema`."""


class DiagnosticsSchema(Schema):
    gradient_norm: float = stored_as("gradient_norm")
    consensus_error: float = stored_as("consensus_error")
    worker_count: int = stored_as("workers")
    gradient_count: int = stored_as("gradients")
    exchange_count: int = stored_as("exchanges")
    bytes_sent: int = stored_as("bytes_sent")
    train_seconds: float = stored_as("seconds")


RESERVED_KEYS = SUMMARY_KEYS | {
    "step",
    *(str(field.serialization_alias) for field in DiagnosticsSchema.model_fields.values()),
}
"""Any other key of a record or a summary is one of the problem's metrics."""


class MetricsLog:
    """The records of a run. With a `path`, it loads that file and writes each record to it."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.records = _read_records(path) if path and path.exists() else []
        self._file_matches_records = False

    def append(self, record: MetricsRecord) -> None:
        """After a rollback or a resume, `record` replaces the records from its step on."""
        if self.records and self.records[-1]["step"] >= record["step"]:
            self.records = [kept for kept in self.records if kept["step"] < record["step"]]
            self._file_matches_records = False
        self.records.append(record)
        if self._path is None:
            return
        if not self._file_matches_records:
            write_atomically(self._path, "".join(map(_format_line, self.records)))
            self._file_matches_records = True
            return
        try:
            with self._path.open("a") as file:
                file.write(_format_line(record))
        except OSError as error:
            raise make_write_error(self._path, error) from error


def _format_line(record: MetricsRecord) -> str:
    return json.dumps(record) + "\n"


def _read_records(path: Path) -> list[MetricsRecord]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(
            f"Cannot read {path} ({error.strerror}); check its permissions."
        ) from error
    records = []
    for line in lines:
        with suppress(ValueError):  # A crash can truncate the last line.
            records.append(json.loads(line))
    return records
