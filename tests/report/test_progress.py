import io
import logging
import subprocess
import sys

import pytest

from flower_dsgdam.report import progress
from flower_dsgdam.report.progress import ProgressCallback, format_summary, log_to_console


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def logger(monkeypatch):
    logger = logging.getLogger("flower_dsgdam")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    yield logger
    logger.setLevel(level)


def test_progress_prints_a_line_per_tenth_of_the_run_without_a_terminal(capsys):
    with ProgressCallback(1000) as callback:
        for step in range(1001):
            callback.on_step_end(step)
            callback.on_evaluation({"step": step, "test_auc": 0.89912, "gradient_norm": 0.1})
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    expected = [f"step {step}/1000, test AUC 0.8991" for step in range(0, 1001, 100)]
    assert stderr.splitlines() == expected


def test_progress_prints_a_line_when_the_interval_elapses(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with ProgressCallback(100) as callback:
        for step in range(1, 6):
            now += 20
            callback.on_step_end(step)
    assert capsys.readouterr().err.splitlines() == ["step 2/100", "step 4/100"]


def test_progress_bar_is_below_the_log_and_parses_no_markup(monkeypatch, logger):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    log_to_console()
    with ProgressCallback(100) as callback:
        callback.on_step_end(60)
        callback.on_step_end(40)
        callback.on_evaluation({"step": 40, "[/custom]": 2.5})
        logger.info("Read [/bold] rows.")
    output_after_log = terminal.getvalue().split("Read [/bold] rows.")[1]
    assert "━" in output_after_log
    assert "step 40/100  [/custom] 2.5" in output_after_log


def test_log_to_console_is_idempotent(capsys, logger):
    log_to_console()
    log_to_console()
    logging.getLogger("flower_dsgdam.training").info("Held out %d rows.", 5)
    assert capsys.readouterr().err == "Held out 5 rows.\n"


@pytest.mark.parametrize(
    ("summary_overrides", "expected"),
    [
        ({}, "complete: 30 steps on 4 workers in 4.1 s, test AUC 0.8991"),
        (
            {"workers": 1, "test_auc": None, "gradient_norm": 1e-7, "train_seconds": 4000},
            "complete: 30 steps on 1 worker in 1 h 6 min, gradient norm 1e-07",
        ),
        (
            {"status": "partial", "lost_peers": ["a", "b"]},
            "partial: 30 steps on 4 workers in 4.1 s, test AUC 0.8991\nlost: a, b",
        ),
        (
            {"status": "failed", "reason": "It diverged."},
            "failed: 30 steps on 4 workers in 4.1 s\nIt diverged.",
        ),
    ],
)
def test_format_summary_has_status_totals_and_main_metric(make_run, summary_overrides, expected):
    assert format_summary(make_run([0.8991], **summary_overrides).parsed_summary) == expected


def test_progress_does_not_import_matplotlib():
    code = "import sys, flower_dsgdam.report.progress; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
