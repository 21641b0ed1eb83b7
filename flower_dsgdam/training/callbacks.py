"""Hooks into the training loop."""

from dataclasses import dataclass
from typing import Protocol

from flower_dsgdam.storage.metrics_log import MetricsLog, MetricsRecord


class Callback(Protocol):
    """Subclass it and override the events of interest."""

    def on_step_end(self, step: int) -> None:
        """Called after every step."""
        return

    def on_evaluation(self, record: MetricsRecord) -> None:
        """Called after every evaluation. The record replaces those from its step on."""
        return


@dataclass
class MetricsLogCallback(Callback):
    metrics_log: MetricsLog

    def on_evaluation(self, record: MetricsRecord) -> None:
        self.metrics_log.append(record)
