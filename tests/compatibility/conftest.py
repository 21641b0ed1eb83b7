import sys

import pytest

pytest.register_assert_rewrite("tests.compatibility.stored_runs")


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    """Loading a user's file adds its directory to `sys.path`."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
