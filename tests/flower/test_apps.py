import json
import shutil
import sys
import tomllib
from importlib import import_module

import pytest
from flwr.app import Context, RecordDict

from flower_dsgdam.config.options import OPTIONS, to_kebab_case
from flower_dsgdam.flower.server.options import UNSUPPORTED_OPTIONS
from tests.support.flower import APPS
from tests.support.grids import FakeSimulationGrid


def read_pyproject(app):
    return tomllib.loads((APPS / app / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("app", "metric", "min_value"),
    [
        ("auc", "test_auc", 0.9),
        ("fair", "worst_class_accuracy", 0.6),
        ("custom", "test_accuracy", 0.7),
    ],
)
def test_app_trains_on_bundled_data(app, metric, min_value, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(APPS / app)
    monkeypatch.chdir(tmp_path)
    app_table = read_pyproject(app)["tool"]["flwr"]["app"]
    server, client = (
        import_module(app_table["components"][component].removesuffix(":app")).app
        for component in ("serverapp", "clientapp")
    )
    config = app_table["config"] | {"steps": 200, "num-server-rounds": 1}
    server(FakeSimulationGrid(client, 2), Context(7, 1, {}, RecordDict(), config))
    summary = json.loads((tmp_path / "runs" / f"{app}-7" / "summary.json").read_text())
    assert summary["status"] == "complete"
    assert summary[metric] > min_value


def test_auc_run_config_has_every_supported_option():
    keys = read_pyproject("auc")["tool"]["flwr"]["app"]["config"].keys()
    assert set(map(to_kebab_case, OPTIONS)) - keys == UNSUPPORTED_OPTIONS.keys()


def test_dependency_installer_needs_no_index_and_keeps_package_importable(flower):
    apps = sorted(path.parent.name for path in APPS.glob("*/pyproject.toml"))
    assert [read_pyproject(app)["project"]["dependencies"] for app in apps] == [[], [], []]
    shutil.copytree(APPS / "auc", flower.home / "auc")
    script = (
        "from flwr.supercore.superexec.dependency_installer import install_app_dependencies\n"
        "install_app_dependencies('auc', run_id=1)\n"
        "import flower_dsgdam\n"
    )
    assert "No additional application dependencies" in flower.run_command(
        sys.executable, "-c", script
    )
