import subprocess
import sys

import pytest


def get_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["simulate", "--help"]])
def test_help_does_not_import_large_libraries(arguments):
    modules = get_imported_modules("-m", "flower_dsgdam", *arguments)
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "grpc", "flwr"}


def test_peer_imports_neither_flower_nor_matplotlib():
    modules = get_imported_modules("-c", "import flower_dsgdam.runtime.peer_runner")
    assert "grpc" in modules
    assert not modules & {"flwr", "matplotlib"}
