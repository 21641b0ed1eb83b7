"""Runs of release 0.1.0 continue under a copy of the package that has one more option."""

import shutil
from pathlib import Path

import pytest

import flower_dsgdam
from tests.compatibility.cases import TOTAL_STEPS
from tests.compatibility.stored_runs import (
    CLI_COMMAND,
    assert_resumed_as_released,
    materialize_fixture,
    run_processes,
)

LAST_FIELD = "    hyperparameters: dict["
ADDED_FIELD = (
    '    added_option: int = define_option(7, Scope.ALL, "An option of a later release.")\n'
)


def copy_package_with_added_option(working_directory):
    """`python -m` imports the package from the working directory first."""
    package = working_directory / "flower_dsgdam"
    shutil.copytree(Path(flower_dsgdam.__file__).parent, package)
    options_file = package / "config/options.py"
    options_file.write_text(options_file.read_text().replace(LAST_FIELD, ADDED_FIELD + LAST_FIELD))


@pytest.mark.parametrize("name", ["table", "launched", "fleet_custom_method"])
def test_stored_run_continues_after_option_is_added(name, tmp_path):
    run = materialize_fixture(name, tmp_path)
    copy_package_with_added_option(tmp_path)
    if run.case.runtime == "fleet":
        init_command = [*CLI_COMMAND, "fleet", "init", run.fleet_file, "--out", run.directory]
        run_processes([init_command], tmp_path)
        assert "added-option = 7" in (run.directory / "alpha/peer.toml").read_text()
        run.run_peers()
    else:
        arguments = ["--resume", "--out", run.directory, "--steps", TOTAL_STEPS]
        run_processes([[*CLI_COMMAND, run.case.runtime, *arguments]], tmp_path)
    assert_resumed_as_released(run)
    assert "added-option = 7" in (run.run_directories[0] / "settings.toml").read_text()
