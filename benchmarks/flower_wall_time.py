"""3,000 steps under Flower, against 3,000 exchanges of the same payload through its server.

The measured time is a complete `flwr run` of apps/auc on a9a, in five rounds. The baseline is
Flower's FedAvg with clients that echo the payload and do not import torch: its startup, plus 3,000
times the mean round time of a short run. Both use the same running SuperLink and SuperNodes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import BenchmarkResult, make_speedup_result, print_results
from tests.support.flower import FlowerEnvironment, FlowerRunResult
from tests.support.grids import make_node_configs

STEPS, ROUNDS = 3000, 5

ECHO_PYPROJECT = """
[project]
name = "echo"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "echo:server", clientapp = "echo:client" }
config = { floats = 0, rounds = 0, nodes = 0 }
"""
ECHO_APP = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    reply = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)

@server.main()
def main(grid, context):
    floats, rounds, nodes = (context.run_config[key] for key in ("floats", "rounds", "nodes"))
    end_times = []
    FedAvg(fraction_evaluate=0.0, min_train_nodes=nodes, min_available_nodes=nodes).start(
        grid,
        ArrayRecord([np.ones(floats, np.float32)]),
        rounds + 1,
        evaluate_fn=lambda *_: end_times.append(time.perf_counter()),
    )
    # The first round waits for the clients to start.
    print(f"A round takes {(end_times[-1] - end_times[1]) / rounds} s")
"""


def run_benchmark() -> Iterator[BenchmarkResult]:
    with FlowerEnvironment() as flower:
        flower.start_superlink(simulation=True)
        measured, baseline = _measure_run_times(
            flower, node_count=10, simulated=True, timed_round_count=40
        )
    yield make_speedup_result(
        "3,000 steps in Flower's simulation, 10 nodes, against FedAvg", measured, baseline, "s", 10
    )
    with FlowerEnvironment() as flower:
        flower.start_superlink(simulation=False)
        flower.start_supernodes(make_node_configs(3))
        measured, baseline = _measure_run_times(
            flower, node_count=3, simulated=False, timed_round_count=3
        )
    yield make_speedup_result(
        "3,000 steps on 3 SuperNodes, against FedAvg", measured, baseline, "s", 100
    )


def _measure_run_times(
    flower: FlowerEnvironment, node_count: int, simulated: bool, timed_round_count: int
) -> tuple[float, float]:
    def run_app(app: str | Path, config: dict[str, object]) -> FlowerRunResult:
        result = flower.run(app, config, node_count if simulated else None)
        assert result.status == "finished:completed", result.log
        return result

    out, echo_directory = flower.home / "run", flower.home / "echo"
    data = {"data": "a9a", "test": "a9a.t"}
    run_config = {"steps": STEPS, "num-server-rounds": ROUNDS, "workers": node_count}
    training_run = run_app("auc", data | run_config | {"out": out})
    summary = json.loads((out / "summary.json").read_text())
    assert summary["status"] == "complete", summary

    # On a ring, each node sends its float32 frame to two neighbors.
    float_count = summary["bytes_sent"] // (STEPS * node_count * 2 * 4)
    echo_directory.mkdir()
    (echo_directory / "pyproject.toml").write_text(ECHO_PYPROJECT)
    (echo_directory / "echo.py").write_text(ECHO_APP)
    echo_run = run_app(
        echo_directory, {"floats": float_count, "rounds": timed_round_count, "nodes": node_count}
    )
    (seconds,) = re.findall(r"A round takes (\S+) s", echo_run.log)
    return training_run.seconds, echo_run.seconds + (STEPS - timed_round_count - 1) * float(seconds)


if __name__ == "__main__":
    print_results(run_benchmark())
