import json

import networkx as nx
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, Result, Strategy
from torch import nn
from torch.testing import assert_close

from flower_dsgdam import (
    AUC,
    InputError,
    LocalSGDA,
    LocalSGDAPlus,
    MetricSpec,
    SmoothedDSGDAM,
    add_handlers,
    load_model,
    make_client_app,
    make_strategy,
    simulate,
)
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.report.record import RunRecord
from tests.support.centralized_reference import write_table
from tests.support.grids import (
    FakeDeploymentGrid,
    FakeSimulationGrid,
    make_deployment_grid,
    make_node_configs,
)

OPTIONS = {"problem": "quadratic", "steps": 20, "eval-every": 20, "step-size": 0.02}


def get_weights(result):
    return dict(result.arrays.to_torch_state_dict())


def make_data(seed, row_count=60):
    features = torch.randn(row_count, 4, generator=torch.Generator().manual_seed(seed))
    return features, (features[:, 0] + features[:, 1] > 0.5).long()


@pytest.mark.parametrize(
    "algorithm", [name for name in METHODS if not METHODS[name].uses_global_average]
)
def test_decentralized_method_matches_simulator(algorithm):
    node_count = METHODS[algorithm].max_workers or 3
    strategy = SmoothedDSGDAM(algorithm=algorithm, **OPTIONS)
    result = strategy.start(
        make_deployment_grid(make_client_app(), node_count), ArrayRecord(), num_rounds=2
    )
    expected = simulate(algorithm=algorithm, workers=node_count, **OPTIONS)
    assert_close(get_weights(result), expected.weights, atol=1e-5, rtol=0)
    for key in ("status", "gradients", "exchanges", "bytes_sent"):
        assert strategy.run.summary[key] == expected.summary[key]


@pytest.mark.parametrize("strategy_class", [LocalSGDA, LocalSGDAPlus])
def test_server_averaging_method_matches_simulator(strategy_class):
    # The nodes have no addresses, so they cannot connect to each other.
    app = make_client_app()
    grid = (
        FakeSimulationGrid(app, 2)
        if strategy_class is LocalSGDA
        else FakeDeploymentGrid(app, [{}] * 2)
    )
    strategy = strategy_class(local_steps=5, **OPTIONS)
    result = strategy.start(grid, ArrayRecord(), num_rounds=2)
    expected = simulate(algorithm=strategy_class.algorithm, workers=2, local_steps=5, **OPTIONS)
    assert_close(get_weights(result), expected.weights, atol=1e-5, rtol=0)
    model_bytes = 4 * sum(tensor.numel() for tensor in (expected.weights | expected.dual).values())
    assert strategy.run.summary["exchanges"] == 4
    assert strategy.run.summary["bytes_sent"] == 4 * 2 * 2 * model_bytes


def test_weights_are_bitwise_identical_for_any_num_rounds(make_grid):
    one_round, five_rounds = (
        SmoothedDSGDAM(steps=52, eval_every=52, compress="int8").start(
            make_grid(make_client_app(), 3), ArrayRecord(), num_rounds
        )
        for num_rounds in (1, 5)
    )
    assert_close(get_weights(one_round), get_weights(five_rounds), atol=0, rtol=0)
    steps = [record["step"] for record in five_rounds.train_metrics_clientapp.values()]
    assert steps == [10, 20, 31, 41, 52]


def test_strategy_follows_fedavg_interface(tmp_path):
    torch.manual_seed(0)
    initial_module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    client_module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    app = make_client_app(
        lambda context: (AUC(client_module), make_data(context.node_config["partition-id"]))
    )
    options = {"steps": 20, "eval_every": 10, "topology": nx.path_graph(3), "regularization": 0.01}
    strategy, evaluated_weights = SmoothedDSGDAM(out=tmp_path, **options), []

    def evaluate(server_round, arrays):
        evaluated_weights.append(arrays.to_torch_state_dict())
        return MetricRecord({"round": server_round})

    result = strategy.start(
        FakeSimulationGrid(app, 3),
        ArrayRecord(initial_module.state_dict()),
        num_rounds=2,
        evaluate_fn=evaluate,
    )

    assert isinstance(strategy, Strategy)
    assert isinstance(result, Result)
    expected = simulate(
        problem=AUC(initial_module), data=[make_data(0), make_data(1), make_data(2)], **options
    )
    assert_close(get_weights(result), expected.weights, atol=1e-4, rtol=0)
    assert_close(dict(evaluated_weights[-1]), get_weights(result))
    assert list(result.evaluate_metrics_serverapp) == [0, 1, 2]
    assert dict(result.evaluate_metrics_clientapp[2]) == {
        "test_auc": pytest.approx(expected.summary["test_auc"], abs=0.01)
    }
    for saved in (load_model(tmp_path, client_module), strategy.model(client_module)):
        assert_close(dict(saved.module.state_dict()), get_weights(result))
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "complete"
    metrics = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == [0, 10, 20]
    assert (tmp_path / "report.html").exists()


def test_node_configs_set_names_and_data_and_links_need_one_address(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "graph.txt").write_text("ash hub\nhub oak\n")
    configs = [{"name": "oak"}, {"name": "Hub", **make_node_configs(1)[0]}, {"name": "ash"}]
    for seed, config in enumerate(configs):
        path = tmp_path / "data" / f"{config['name'].lower()}.csv"
        config["data"] = str(write_table(path, *(tensor.numpy() for tensor in make_data(seed))))
    options = {"steps": 20, "label": "label", "topology": tmp_path / "graph.txt"}
    strategy = SmoothedDSGDAM(out=tmp_path / "run", **options)
    result = strategy.start(FakeDeploymentGrid(make_client_app(), configs), num_rounds=1)
    expected = simulate(data=tmp_path / "data", **options)
    assert_close(get_weights(result), expected.weights, atol=1e-4, rtol=0)
    assert len(load_model(tmp_path / "run").predict(configs[0]["data"]).scores) == 60


def test_add_handlers_keeps_existing_handlers():
    app = ClientApp()
    app.train()(
        lambda message, context: Message(RecordDict({"existing": ConfigRecord()}), reply_to=message)
    )
    grid = make_deployment_grid(add_handlers(app), 2)
    assert get_weights(SmoothedDSGDAM(**OPTIONS).start(grid, num_rounds=1))
    assert "existing" in app(Message(RecordDict(), 900, "train"), grid.contexts[900]).content


def test_message_ttl_covers_timeout():
    grid, week = make_deployment_grid(make_client_app(), 2), 7 * 24 * 3600
    SmoothedDSGDAM(**OPTIONS).start(grid, num_rounds=1, timeout=week)
    assert min(message.metadata.ttl for message in grid.requests) >= week


def test_interrupted_run_saves_latest_model_for_init(tmp_path):
    def interrupt(server_round, arrays):
        if server_round:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SmoothedDSGDAM(out=tmp_path, **OPTIONS).start(
            FakeSimulationGrid(make_client_app(), 2), num_rounds=2, evaluate_fn=interrupt
        )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("partial", 10)
    strategy = SmoothedDSGDAM(init=tmp_path, **OPTIONS)
    strategy.start(FakeSimulationGrid(make_client_app(), 2), num_rounds=1)
    assert strategy.run.metrics[0]["gradient_norm"] == pytest.approx(
        json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["gradient_norm"]
    )


def test_run_directory_has_the_metric_specs_of_the_nodes_problem(tmp_path):
    class DeclaringAUC(AUC):
        metric_specs = (MetricSpec("recall", "maximize", "unit-interval"), *AUC.metric_specs)

    app = make_client_app(lambda context: DeclaringAUC())
    SmoothedDSGDAM(out=tmp_path, **OPTIONS).start(make_deployment_grid(app, 2), num_rounds=1)
    assert RunRecord.read(tmp_path).metric_specs == list(DeclaringAUC.metric_specs)


def test_privacy_wrapper_strategy_is_rejected():
    wrapper = DifferentialPrivacyServerSideFixedClipping(SmoothedDSGDAM(), 1.0, 1.0, 2)
    with pytest.raises(InputError, match="cannot be wrapped"):
        wrapper.configure_train(
            1, ArrayRecord(), ConfigRecord(), make_deployment_grid(make_client_app(), 2)
        )


def test_make_strategy_selects_class_by_algorithm():
    strategy_classes = [type(make_strategy(algorithm=name, out="")) for name in ("", *METHODS)]
    assert strategy_classes == [SmoothedDSGDAM] * 8 + [LocalSGDA, LocalSGDAPlus]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepz": 5}, "did you mean 'steps'"),
        ({"steps": 0}, "'steps' must be .*, got 0"),
        ({"algorithm": "dsgda", "gamma": 1}, "has the hyperparameter 'gamma'"),
        ({"algorithm": "local-sgda"}, "averages through the server"),
        ({"resume": True}, "resume is not supported"),
        ({"data": torch.zeros(3, 3)}, "data .* got Tensor.*make_client_app"),
        ({"model": nn.Linear(1, 1)}, "model .* got Linear.*make_client_app"),
    ],
)
def test_constructor_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        SmoothedDSGDAM(**options)


def test_start_rejects_invalid_arguments_before_sending_messages(tmp_path):
    grid = make_deployment_grid(make_client_app(), 2)
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(InputError, match="is not empty"):
        SmoothedDSGDAM(out=tmp_path).start(grid)
    with pytest.raises(InputError, match=r"num_rounds .* got 3"):
        SmoothedDSGDAM(steps=2).start(grid, num_rounds=3)
    with pytest.raises(InputError, match="train_config"):
        SmoothedDSGDAM().start(grid, train_config=ConfigRecord({"lr": 0.1}))
    with pytest.raises(InputError, match=r"init .* initial_arrays"):
        SmoothedDSGDAM(init=tmp_path).start(grid, ArrayRecord(nn.Linear(1, 1).state_dict()))
    assert grid.requests == []
    assert (tmp_path / "summary.json").read_text() == "{}"
