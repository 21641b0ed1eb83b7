"""Runs `dsgdam` in the test's process, through its real entry point."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from flower_dsgdam.cli.app import main

CLI_COMMAND = [sys.executable, "-m", "flower_dsgdam"]
"""For tests that need a subprocess."""


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
    with (
        patch("sys.argv", ["dsgdam", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())
