"""Console output of a run: a progress bar or progress lines, the log, and the final summary."""

import logging
import math
import sys
from collections.abc import Sequence
from time import monotonic
from typing import Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from flower_dsgdam.errors import format_list
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.report.formatting import format_duration, pluralize
from flower_dsgdam.report.metrics import format_main_metrics
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.summary import RunSummary
from flower_dsgdam.training.callbacks import Callback

_LINES_PER_RUN = 10
_MAX_LINE_INTERVAL = 30.0
"""In seconds."""


class ProgressCallback(Callback):
    """A context manager that shows progress on stderr: a bar on a terminal, otherwise lines."""

    def __init__(self, total_steps: int, declared_specs: Sequence[MetricSpec] = ()) -> None:
        self._total_steps, self._declared_specs = total_steps, declared_specs
        self._step = 0
        self._main_metrics: list[str] = []
        self._start: tuple[int, float] | None = None  # The first step seen, and its time.
        self._printed_segment = -1
        self._line_deadline = math.inf
        self._live: Live | None = None

    def __enter__(self) -> Self:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        if sys.stderr.isatty() and console.is_interactive:
            self._live = Live(
                console=console,
                get_renderable=self._render_bar,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)
        else:
            self._line_deadline = monotonic() + _MAX_LINE_INTERVAL
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._live:
            self._live.stop()

    def on_step_end(self, step: int) -> None:
        """Record `step`. Rich renders the bar in its own thread."""
        self._step = step
        now = monotonic()
        # A resumed run starts after step 0, and a rollback decreases the step.
        if self._start is None or step < self._start[0]:
            self._start = (step, now)
        if now > self._line_deadline:
            self._print_line([])

    def on_evaluation(self, record: MetricsRecord) -> None:
        self._step = record.get("step", self._step)
        self._main_metrics = format_main_metrics(record, self._declared_specs)
        segment = _LINES_PER_RUN * self._step // max(self._total_steps, 1)
        is_near_deadline = monotonic() > self._line_deadline - _MAX_LINE_INTERVAL / 2
        if self._live is None and (segment != self._printed_segment or is_near_deadline):
            self._printed_segment = segment
            self._print_line(self._main_metrics)

    def _print_line(self, formatted_metrics: list[str]) -> None:
        self._line_deadline = monotonic() + _MAX_LINE_INTERVAL
        progress = f"step {self._step}/{self._total_steps}"
        print(progress, *formatted_metrics, sep=", ", file=sys.stderr, flush=True)

    def _render_bar(self) -> RenderableType:
        step, start = self._step, self._start
        details = list(self._main_metrics)
        if start and start[0] < step < self._total_steps:
            seconds_per_step = (monotonic() - start[1]) / (step - start[0])
            details.append(f"{format_duration(seconds_per_step * (self._total_steps - step))} left")
        grid = Table.grid(padding=(0, 2))
        grid.add_row(
            ProgressBar(self._total_steps, step, width=20),
            Text(f"step {step}/{self._total_steps}"),
            Text(", ".join(details)),
        )
        return grid


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A StreamHandler binds its stream, but Rich replaces sys.stderr while the bar is live.
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def log_to_console() -> None:
    """Print the package's log messages on stderr, without a prefix."""
    logger = logging.getLogger("flower_dsgdam")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        logger.addHandler(_StderrHandler())


def format_summary(summary: RunSummary, declared_specs: Sequence[MetricSpec] = ()) -> str:
    """The status line, followed by the lost peers and the `reason`, if there are any."""
    steps = pluralize(summary.step_count, "step")
    workers = pluralize(summary.worker_count, "worker")
    totals = f"{steps} on {workers} in {format_duration(summary.train_seconds)}"
    main_metrics = [] if summary.failed else format_main_metrics(summary.metrics, declared_specs)
    lines = [", ".join([f"{summary.status}: {totals}", *main_metrics])]
    if summary.unrepresented_workers:
        lines.append(f"lost: {format_list(summary.unrepresented_workers, max_count=10)}")
    if summary.reason:
        lines.append(summary.reason)
    return "\n".join(lines)
