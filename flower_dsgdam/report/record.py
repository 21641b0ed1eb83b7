"""The data of a finished run that reports read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from flower_dsgdam.errors import InputError
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.storage.metric_specs import read_metric_specs
from flower_dsgdam.storage.metrics_log import METRICS_FILE, MetricsLog, MetricsRecord
from flower_dsgdam.storage.summary import SUMMARY_FILE, FailureKind, RunSummary, read_summary


@dataclass(frozen=True)
class RunRecord:
    summary: dict[str, Any]
    """The contents of `summary.json`."""
    metrics: list[MetricsRecord]
    """The records of `metrics.jsonl`. Empty if the run failed before its first evaluation."""
    metric_specs: Sequence[MetricSpec] = ()
    """The metrics that the problem declares."""

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        if (summary := read_summary(run_directory)) is None:
            raise InputError(
                f"Cannot read the run in {run_directory}: it has no {SUMMARY_FILE}; pass the "
                "directory of a finished run."
            )
        records = MetricsLog(run_directory / METRICS_FILE).records
        return cls(summary.to_stored(), records, read_metric_specs(run_directory))

    @cached_property
    def parsed_summary(self) -> RunSummary:
        return RunSummary.from_stored(self.summary)

    @property
    def failed(self) -> bool:
        return self.parsed_summary.failed

    @property
    def diverged(self) -> bool:
        return self.parsed_summary.failure_kind is FailureKind.DIVERGED

    @property
    def records_by_step(self) -> dict[int, MetricsRecord]:
        """In ascending order. After a rollback, a record replaces those from its step on."""
        records: dict[int, MetricsRecord] = {}
        for record in self.metrics:
            while records and next(reversed(records)) >= record["step"]:
                records.popitem()
            records[record["step"]] = record
        return records

    @property
    def final_record(self) -> MetricsRecord:
        """The last metrics record, updated with the summary."""
        return (self.metrics[-1] if self.metrics else {}) | self.summary
