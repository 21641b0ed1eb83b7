"""How a run ended: the contents of `summary.json`. It does not import torch."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.json_files import read_json

SUMMARY_FILE = "summary.json"

Key = TypeVar("Key")


class RunStatus(StrEnum):
    COMPLETE = "complete"
    PARTIAL = "partial"
    """The run was stopped, or its model does not cover every worker's data."""
    FAILED = "failed"


class FailureKind(StrEnum):
    DIVERGED = "diverged"
    INVALID_INPUT = "invalid_input"
    ERROR = "error"
    """Any other cause, such as a full disk or unreachable peers."""


class RunSummary(Schema):
    format_version: Literal[1] = stored_as("format")
    """Also the version of `metrics.jsonl`, `settings.toml` and `topology.json`."""
    status: RunStatus = stored_as("status")
    reason: str | None = stored_as("reason")
    """Why the status is not `complete`. It is for people; code reads the other attributes."""
    stopped: bool = stored_as("stopped")
    algorithm: str = stored_as("algorithm")
    problem: str = stored_as("problem")
    step_count: int = stored_as("steps")
    worker_count: int = stored_as("workers")
    unrepresented_workers: list[str] = stored_as("lost_peers")
    rejoin_steps: dict[str, int] = stored_as("returned_peers")
    regroup_count: int = stored_as("regroups")
    train_seconds: float = stored_as("train_seconds")
    gradient_count: int = stored_as("gradients")
    exchange_count: int = stored_as("exchanges")
    bytes_sent: int = stored_as("bytes_sent")
    warnings: list[str] = stored_as("remarks")
    failure_kind: FailureKind | None = stored_as("failure_kind", default=None)
    """Stored only if the run failed."""
    hyperparameters: dict[str, Any] | None = stored_as("method", default=None, exclude=True)
    """The method's, as used. Stored only if the run produced a model."""
    metrics: dict[str, float | None] = stored_as("metrics", default={}, exclude=True)
    """The problem's. Each is stored as a top-level key."""

    @property
    def failed(self) -> bool:
        return self.status is RunStatus.FAILED

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        if not isinstance(stored, dict):
            return super().from_stored(stored)
        values = {key: value for key, value in stored.items() if key in SUMMARY_KEYS}
        metrics = {key: value for key, value in stored.items() if key not in SUMMARY_KEYS}
        return super().from_stored(_migrate_failure_kind(values) | {"metrics": metrics})

    def to_stored(self) -> dict[str, Any]:
        stored = self.model_dump(mode="json", by_alias=True)
        if self.failure_kind is None:
            del stored["failure_kind"]
        method = {} if self.hyperparameters is None else {"method": self.hyperparameters}
        return stored | self.metrics | method

    def replace(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)

    def as_failed(self, failure_kind: FailureKind, reason: str) -> Self:
        return self.replace(
            status=RunStatus.FAILED, failure_kind=failure_kind, reason=reason, stopped=False
        )


SUMMARY_KEYS = frozenset(
    str(field.serialization_alias)
    for name, field in RunSummary.model_fields.items()
    if name != "metrics"
)


def _migrate_failure_kind(stored: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 recorded a divergence only in the text of `reason`."""
    if stored.get("status") != RunStatus.FAILED or "failure_kind" in stored:
        return stored
    diverged = "diverg" in str(stored.get("reason")).lower()
    return stored | {"failure_kind": FailureKind.DIVERGED if diverged else FailureKind.ERROR}


def read_summary(directory: Path) -> RunSummary | None:
    """None until the run has ended."""
    path = directory / SUMMARY_FILE
    return RunSummary.parse(read_json(path), path) if path.exists() else None


def select_best_result(summaries: Mapping[Key, RunSummary]) -> Key:
    """The key of the peer whose result represents the run.

    The step comes first, so that the model of a peer that left early cannot hide a later failure.
    """

    def get_sort_key(key: Key) -> tuple[int, bool, int]:
        summary = summaries[key]
        return summary.step_count, not summary.failed, -len(summary.unrepresented_workers)

    return max(summaries, key=get_sort_key)


def merge_warnings(summaries: Iterable[RunSummary]) -> list[str]:
    return list(dict.fromkeys(warning for summary in summaries for warning in summary.warnings))
