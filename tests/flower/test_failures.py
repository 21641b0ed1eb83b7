"""A fatal error names the node and the reason. A run continues after a node becomes unavailable."""

import json
import socket
import threading

import pytest
import torch
from flwr.app import Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from torch import nn

from flower_dsgdam import (
    AUC,
    InputError,
    LocalSGDA,
    Problem,
    Quadratic,
    RunError,
    SmoothedDSGDAM,
    add_handlers,
    make_client_app,
    simulate,
)
from flower_dsgdam.flower.messages import RECORD_KEY
from flower_dsgdam.flower.server import discovery
from tests.support.flower import TIMEOUT
from tests.support.grids import (
    FakeDeploymentGrid,
    FakeSimulationGrid,
    SimulatedCrash,
    make_deployment_grid,
    make_node_configs,
)

OPTIONS = {"problem": "quadratic", "steps": 20}


class MeanProblem(Problem):
    """x converges to the mean of the rows. `loss` raises `error` after `remaining_calls` calls."""

    def __init__(self, error=None, remaining_calls=0):
        self.error, self.remaining_calls = error, remaining_calls

    def variables(self):
        return nn.Linear(1, 1, bias=False), torch.zeros(1)

    def loss(self, x, y, batch):
        self.remaining_calls -= 1
        if self.error and self.remaining_calls < 0:
            raise self.error
        return (x.weight - batch[0]).square().mean() - y.square().sum()


def make_mean_app(make_faulty_problem):
    """Nodes 900, 899, … hold the values 0, 1, …. Node 898 calls `make_faulty_problem`."""

    def load(context):
        problem = make_faulty_problem() if context.node_id == 898 else MeanProblem()
        return problem, torch.full((10, 1), 900.0 - context.node_id)

    return make_client_app(load)


def test_simulation_with_too_few_nodes_is_rejected():
    with pytest.raises(RunError, match=r"needs 4 nodes, but Flower has 2 \(node 899.*supernodes=4"):
        SmoothedDSGDAM(workers=4).start(FakeSimulationGrid(make_client_app(), 2))


def test_output_directory_is_reusable_after_failure_before_first_round(tmp_path):
    strategy = SmoothedDSGDAM(workers=2, out=tmp_path, **OPTIONS)
    with pytest.raises(RunError, match="needs 2 nodes"):
        strategy.start(FakeSimulationGrid(make_client_app(), 1))
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    strategy.start(FakeSimulationGrid(make_client_app(), 2), num_rounds=1)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "complete"


@pytest.mark.parametrize(
    ("node_count", "remedy"), [(0, "start 3 more"), (2, "1 more"), (4, "stop 1")]
)
def test_deployment_with_wrong_node_count_is_rejected(node_count, remedy):
    with pytest.raises(RunError, match=f"needs 3 nodes, but Flower has {node_count} .*{remedy}"):
        SmoothedDSGDAM(workers=3, start_timeout=0.1).start(
            make_deployment_grid(make_client_app(), node_count)
        )


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([{}, {}], "has an address; start the SuperNodes with --node-config"),
        ([{"address": "127.0.0.1:1"}] * 2, "both have the address 127.0.0.1:1"),
        ([{"address": "0.0.0.0:1"}, {}], "node 900: address .* got 0.0.0.0:1"),
        ([{}, {"address": "a b"}], "node 899: 'a b' is not an address"),
        ([{"data": "digits"}, {}], "Node 900 has 'data' in its node config, but node 899 does not"),
        ([{"name": "a"}, {"name": "A"}], "Two workers are named"),
    ],
)
def test_invalid_node_config_is_rejected_and_output_directory_stays_empty(
    configs, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        SmoothedDSGDAM(out=tmp_path).start(FakeDeploymentGrid(make_client_app(), configs))
    assert not any(tmp_path.iterdir())


def test_node_config_overrides_device():
    configs = make_node_configs(2)
    configs[1]["device"] = "cuda:99"
    with pytest.raises(InputError, match=r"worker-1 \(node 899\): The device cuda:99"):
        SmoothedDSGDAM(start_timeout=1, **OPTIONS).start(
            FakeDeploymentGrid(make_client_app(), configs)
        )


def test_model_option_with_client_module_is_rejected():
    app = make_client_app(lambda context: AUC(nn.Linear(64, 1)))
    with pytest.raises(InputError, match="model = 'mlp' would replace"):
        SmoothedDSGDAM(model="mlp", steps=3).start(make_deployment_grid(app, 2))


def test_node_config_with_test_but_no_data_is_rejected():
    configs = [config | {"test": "digits"} for config in make_node_configs(2)]
    with pytest.raises(InputError, match="sets test but not data"):
        SmoothedDSGDAM(steps=3).start(FakeDeploymentGrid(make_client_app(), configs))


def test_app_load_error_names_node_and_remedy():
    def app(message, context):
        error = Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, "Cannot load `ClientApp`")
        return Message(error, reply_to=message)

    with pytest.raises(RunError, match=r"node \d+ failed: .*install the app's dependencies"):
        SmoothedDSGDAM().start(make_deployment_grid(app, 2))


def test_discovery_logs_busy_node_while_waiting(monkeypatch):
    logged_nodes, has_logged = [], threading.Event()

    def record_log(level, template, nodes):
        logged_nodes.append(nodes)
        has_logged.set()

    monkeypatch.setattr(discovery, "log", record_log)

    def block_until_logged(message, context, call_next):
        assert context.node_id == 900 or has_logged.wait(30)
        return call_next(message, context)

    grid = FakeDeploymentGrid(add_handlers(ClientApp(mods=[block_until_logged])), [{}] * 2)
    with pytest.raises(RunError, match="Flower has 2"):
        SmoothedDSGDAM(workers=3, start_timeout=0.1).start(grid)
    assert "node 899" in logged_nodes[0]


def test_calls_queued_after_failed_simulation_log_no_traceback(caplog):
    grid = FakeSimulationGrid(make_client_app(), 2)
    with pytest.raises(InputError, match="cuda:99"):
        SmoothedDSGDAM(device="cuda:99", **OPTIONS).start(grid)
    caplog.clear()
    for message in grid.requests[2:]:
        grid.app(message, grid.contexts[message.metadata.dst_node_id])
    assert not [record for record in caplog.records if record.exc_info]


def test_client_app_without_handlers_is_rejected():
    with pytest.raises(RunError, match=r"node \d+ failed: .*use make_client_app"):
        SmoothedDSGDAM().start(make_deployment_grid(ClientApp(), 2))


def test_invalid_load_result_is_rejected():
    app = make_client_app(lambda context: (nn.Linear(1, 1), "digits"))
    with pytest.raises(InputError, match=r"load must return .* got \(Linear, str\)"):
        SmoothedDSGDAM().start(make_deployment_grid(app, 2))


def test_node_with_different_protocol_version_is_rejected():
    def reply_with_protocol_1(message, context, call_next):
        reply = call_next(message, context)
        reply.content[RECORD_KEY]["protocol"] = 1
        return reply

    app = add_handlers(ClientApp(mods=[reply_with_protocol_1]))
    with pytest.raises(InputError, match=r"protocol .* got 1"):
        SmoothedDSGDAM().start(make_deployment_grid(app, 2))


def test_error_in_load_fails_the_run(make_grid, tmp_path):
    grid = make_grid(make_mean_app(lambda: open(tmp_path / "missing.csv")), 3)  # noqa: PTH123, SIM115
    with pytest.raises(RunError, match=r"worker-2 \(node 898\): FileNotFoundError: .*missing.csv"):
        SmoothedDSGDAM(out=tmp_path / "run", start_timeout=3).start(grid)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["status"] == "failed"
    assert "worker-2" in summary["reason"]


def test_error_during_round_fails_the_run_and_cancels_other_workers():
    existing_threads = set(threading.enumerate())
    grid = FakeSimulationGrid(
        make_mean_app(lambda: MeanProblem(KeyError("sensor"), remaining_calls=150)), 3
    )
    with pytest.raises(RunError, match=r"worker-2 \(node 898\): KeyError: 'sensor'"):
        SmoothedDSGDAM(steps=10**9, eval_every=50).start(grid, num_rounds=1)
    for thread in set(threading.enumerate()) - existing_threads:
        if thread.name == "dsgdam-node":
            thread.join(TIMEOUT)
            assert not thread.is_alive()


def test_port_in_use_is_reported():
    configs = make_node_configs(2)
    with (
        socket.create_server(("127.0.0.1", int(configs[1]["address"].split(":")[1]))),
        pytest.raises(InputError, match=r"worker-1 \(node 899\): Cannot listen on 127.0.0.1"),
    ):
        SmoothedDSGDAM(start_timeout=3, **OPTIONS).start(
            FakeDeploymentGrid(make_client_app(), configs)
        )


@pytest.mark.parametrize("node_count", [2, 3], ids=["only link down", "one ring link down"])
def test_unreachable_port_fails_the_run(node_count):
    configs = make_node_configs(node_count + 2)
    for config in configs[:2]:
        config["listen"] = configs.pop()["address"]
    strategy = SmoothedDSGDAM(start_timeout=2, peer_timeout=30, **OPTIONS)
    with pytest.raises(RunError, match=r"On worker-[01] \(node \d+\): .*worker-[01].*refused"):
        strategy.start(FakeDeploymentGrid(make_client_app(), configs))
    assert strategy.run.summary["status"] == "failed"


def test_timeout_error_names_unresponsive_node():
    def crash():
        raise SimulatedCrash

    with pytest.raises(RunError, match=r"No reply from .*worker-0 \(node 898\) .*timeout = 2 s"):
        LocalSGDA().start(FakeDeploymentGrid(make_mean_app(crash), [{}] * 3), timeout=2)


def test_divergence_fails_the_run():
    strategy = SmoothedDSGDAM(step_size=1e6, **OPTIONS)
    with pytest.raises(RunError, match="diverged"):
        strategy.start(make_deployment_grid(make_client_app(), 2))
    assert strategy.run.summary["failure_kind"] == "diverged"


@pytest.mark.parametrize("strategy_class", [SmoothedDSGDAM, LocalSGDA])
def test_nodes_with_different_problem_fields_are_rejected(strategy_class):
    app = make_client_app(lambda context: Quadratic(curvature=context.node_id - 898))
    with pytest.raises(InputError, match=r"curvature is [12].0 on .* but [12].0 on"):
        strategy_class(steps=2).start(make_deployment_grid(app, 2), num_rounds=1)


def test_settings_of_a_run_on_client_data_are_rejected_on_replay(tmp_path):
    SmoothedDSGDAM(steps=2, out=tmp_path).start(
        FakeSimulationGrid(make_mean_app(MeanProblem), 2), num_rounds=1
    )
    with pytest.raises(InputError, match="pass data and problem again"):
        simulate(tmp_path / "settings.toml")


def test_node_failure_gives_partial_run_with_solution_of_live_nodes():
    strategy = SmoothedDSGDAM(steps=240, eval_every=80, step_size=0.1, peer_timeout=3)
    grid = make_deployment_grid(
        make_mean_app(lambda: MeanProblem(SimulatedCrash(), remaining_calls=100)), 3
    )
    result = strategy.start(grid, num_rounds=3)
    summary = strategy.run.summary
    assert (summary["status"], summary["lost_peers"]) == ("partial", ["worker-2"])
    assert (summary["steps"], result.train_metrics_clientapp[3]["workers"]) == (240, 2)
    assert strategy.run.weights["weight"].item() == pytest.approx(0.5, abs=0.01)


def test_node_isolated_between_rounds_continues_alone():
    load_counter = iter(range(2))

    def crash_on_second_load():
        if next(load_counter):
            raise SimulatedCrash
        return MeanProblem()

    strategy = SmoothedDSGDAM(steps=20, start_timeout=3, peer_timeout=2)
    grid = make_deployment_grid(make_mean_app(crash_on_second_load), 3)
    del grid.contexts[899]
    strategy.start(grid, num_rounds=2)
    summary = strategy.run.summary
    assert (summary["status"], summary["lost_peers"]) == ("partial", ["worker-1"])


def test_node_restart_between_rounds_gives_partial_run():
    def restart_node(server_round, arrays):
        if server_round == 1:
            grid.contexts[899].state = RecordDict()

    strategy, grid = (
        LocalSGDA(problem="quadratic", steps=2),
        make_deployment_grid(make_client_app(), 2),
    )
    strategy.start(grid, num_rounds=2, evaluate_fn=restart_node)
    summary = strategy.run.summary
    assert (summary["status"], summary["lost_peers"]) == ("partial", ["worker-1"])


def test_node_failure_under_local_sgda_gives_partial_run():
    load_counter = iter(range(1000))

    def crash_on_fifth_load():
        if next(load_counter) == 4:
            raise SimulatedCrash
        return MeanProblem()

    strategy = LocalSGDA(steps=20, eval_every=20, step_size=0.25)
    grid = FakeDeploymentGrid(
        make_mean_app(crash_on_fifth_load), [{"partition-id": index} for index in range(3)]
    )
    grid.reports_unavailable_nodes = True
    strategy.start(grid, num_rounds=1)
    summary = strategy.run.summary
    assert (summary["status"], summary["lost_peers"]) == ("partial", ["worker-2"])
    assert strategy.run.weights["weight"].item() == pytest.approx(0.5, abs=0.01)
