"""End-to-end tests of `flwr run`, under the simulation and deployment runtimes."""

import json
import re
import shutil
from pathlib import Path

from safetensors.torch import load_file
from torch.testing import assert_close

from flower_dsgdam import simulate
from tests.support.flower import APPS
from tests.support.grids import make_node_configs

FLOWER_DOCS = Path(__file__).parents[2] / "docs" / "flower.md"


def run_app(flower, app, output_directory, node_count=None, **config):
    """Assert that the run completes, and return its weights."""
    result = flower.run(app, config | {"out": output_directory}, node_count)
    assert result.status == "finished:completed", result.log
    assert json.loads((output_directory / "summary.json").read_text())["status"] == "complete"
    return load_file(output_directory / "model.safetensors")


def test_simulation_runtime_matches_simulator(flower, real_data, tmp_path):
    options = {"data": real_data / "a9a", "test": real_data / "a9a.t", "steps": 200}
    flower.start_superlink(simulation=True)
    one_round, five_rounds = (
        run_app(flower, "auc", tmp_path / str(count), 10, **options, **{"num-server-rounds": count})
        for count in (1, 5)
    )
    assert_close(one_round, five_rounds, atol=0, rtol=0)
    assert_close(five_rounds, simulate(workers=10, **options).weights, atol=1e-4, rtol=0)


def test_deployment_runtime_matches_simulator(flower, real_data, tmp_path):
    lines = (real_data / "a9a").read_text().splitlines(keepends=True)
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    configs = make_node_configs(3)
    for index, config in enumerate(configs):
        config["data"] = data_directory / f"site-{index}"
        config["data"].write_text("".join(lines[index::3]))
    flower.start_superlink(simulation=False)
    flower.start_supernodes(configs)

    options = {"test": real_data / "a9a.t", "steps": 200}
    flower_options = {"num-server-rounds": 2, "start-timeout": 120}
    weights = run_app(flower, "auc", tmp_path / "run", **options, **flower_options)
    assert_close(weights, simulate(data=data_directory, **options).weights, atol=1e-4, rtol=0)


def test_killed_worker_fails_simulation_and_is_named(flower, tmp_path):
    app = shutil.copytree(APPS / "custom", tmp_path / "app")
    with (app / "dsgdam_custom" / "task.py").open("a") as task:
        task.write(
            "def load_data(partition_id, num_partitions, load=load_data):\n"
            "    import signal\n"
            "    if partition_id == 1:\n"
            "        signal.raise_signal(signal.SIGKILL)\n"
            "    return load(partition_id, num_partitions)\n"
        )
    flower.start_superlink(simulation=True)
    result = flower.run(app, node_count=2)
    assert result.status == "finished:failed"
    pattern = r"On worker-1 \(node \d+\): Its worker process crashed"
    assert re.search(pattern, result.log), result.log


def test_documented_app_runs(flower, tmp_path):
    files = re.findall(
        r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", FLOWER_DOCS.read_text(), re.DOTALL
    )
    for name, text in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    flower.start_superlink(simulation=True)
    result = flower.run(tmp_path / "my-app", node_count=3)
    assert result.status == "finished:completed", result.log
    assert float(re.search(r"complete: .* test AUC ([\d.]+)", result.log)[1]) > 0.95
