"""End-to-end tests of user-defined problems."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils.data import Dataset

from flower_dsgdam import Fair, InputError, MetricSpec, load_model, simulate
from flower_dsgdam.algorithms import METHODS
from tests.support.example_problems import EdgeCaseModule, Instrumental, Shifted, with_layer
from tests.support.peers import run_peers
from tests.support.weights import is_bitwise_equal

SHORT_RUN = {"workers": 3, "steps": 30, "batch_size": 16, "eval_every": 10}


def test_two_modules_converge_to_known_solution():
    instruments, confounder = torch.randn(400, 2), torch.randn(400, 1)
    inputs = instruments + confounder
    outcomes = inputs @ torch.tensor([2.0, -1.0]) + 0.5 + 3 * confounder.squeeze(1)
    data = (inputs, instruments, outcomes)
    options = {"workers": 4, "batch_size": "full", "steps": 1500, "precision": "float64"}
    result = simulate(problem=Instrumental(), data=data, test=data, **options)

    a, z = (torch.cat([matrix, torch.ones(400, 1)], 1).double() for matrix in (inputs, instruments))
    solution = torch.linalg.solve(z.T @ a, z.T @ outcomes.double())
    actual = torch.cat([result.weights["weight"][0], result.weights["bias"]])
    torch.testing.assert_close(actual, solution, atol=1e-5, rtol=0)
    assert result.dual["y.weight"].abs().max() < 1e-5


def test_frozen_tied_and_unused_parameters_are_preserved(blobs):
    model = EdgeCaseModule()
    before = deepcopy(model.state_dict())
    after = simulate(problem=Shifted(model), data=blobs, **SHORT_RUN).weights

    assert is_bitwise_equal(model.state_dict(), before), "the user's module was modified"
    for name in before:
        if name.startswith(("frozen", "unused")):
            torch.testing.assert_close(after[name], before[name], atol=1e-6, rtol=0)
        else:
            assert (after[name] - before[name]).abs().max() > 1e-3
    assert torch.equal(after["frozen.weight"], before["frozen.weight"])
    assert torch.equal(after["first.weight"], after["second.weight"])
    EdgeCaseModule().load_state_dict(after)


def test_loaded_module_preserves_tied_weights_and_precision(blobs, tmp_path):
    options = SHORT_RUN | {"steps": 1, "precision": "float64", "out": tmp_path}
    weights = simulate(problem=Shifted(EdgeCaseModule()), data=blobs, **options).weights
    loaded = load_model(tmp_path, EdgeCaseModule()).module
    assert loaded.first.weight is loaded.second.weight
    torch.testing.assert_close(loaded.state_dict(), weights, atol=0, rtol=0)


def test_pruned_layer_trains_like_plain_layer(blobs):
    model = with_layer(nn.Identity())
    plain = simulate(problem=Shifted(model), data=blobs, **SHORT_RUN).weights
    prune.identity(model[0], "weight")
    hooked = simulate(problem=Shifted(model), data=blobs, **SHORT_RUN).weights
    torch.testing.assert_close(hooked["0.weight_orig"], plain["0.weight"])


def test_training_starts_from_pretrained_weights(blobs):
    model = with_layer(nn.BatchNorm1d(8))
    model.load_state_dict(simulate(problem=Shifted(model), data=blobs, **SHORT_RUN).weights)
    result = simulate(problem=Shifted(model.eval()), data=blobs, test=blobs, **SHORT_RUN)
    assert result.metrics[0]["test_loss"] == pytest.approx(
        cross_entropy(model(blobs[0]), blobs[1]).item(), rel=1e-5
    )
    assert result.weights["1.num_batches_tracked"] == 60


@pytest.mark.parametrize("algorithm", METHODS)
def test_batchnorm_tracks_one_batch_per_step(blobs, algorithm):
    options = SHORT_RUN | {"algorithm": algorithm, "workers": METHODS[algorithm].max_workers or 3}
    result = simulate(problem=Shifted(with_layer(nn.BatchNorm1d(8))), data=blobs, **options)
    counter = result.weights["1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, 30)


def test_eval_mode_layer_keeps_its_buffers(blobs):
    model = with_layer(nn.BatchNorm1d(8).eval())
    weights = simulate(problem=Shifted(model), data=blobs, **SHORT_RUN).weights
    assert not weights["1.running_mean"].any()
    assert weights["1.num_batches_tracked"] == 0


def test_custom_metrics_are_test_means_in_eval_mode(blobs, tmp_path):
    class WithMetrics(Shifted):
        def metrics(self, x, y, batch):
            return {"mean_logit": x(batch[0]).mean(), "ones": batch[1].eq(1).double().mean()}

    model = with_layer(nn.Dropout(0.5))
    result = simulate(problem=WithMetrics(model), data=blobs, test=blobs, out=tmp_path, **SHORT_RUN)
    logits = load_model(tmp_path, model).module(blobs[0])
    assert result.summary["mean_logit"] == pytest.approx(logits.mean().item(), abs=1e-6)
    assert [record["ones"] for record in result.metrics] == [0.25] * 4


def test_y_stays_in_custom_feasible_set(make_executor, blobs):
    class Boxed(Shifted):
        def project(self, y):
            return y.clamp(0.2, 0.3)

    executor = make_executor(problem=Boxed(EdgeCaseModule()), data=blobs)
    for _ in range(20):
        ys = executor.state.z[:, -3:]
        torch.testing.assert_close(ys, ys.clamp(0.2, 0.3))
        executor.run_steps(1)


class NoisyDataset(Dataset):
    def __init__(self, inputs, classes, noise):
        self.inputs, self.classes, self.noise = inputs, classes, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise * torch.randn(6), int(self.classes[index])


def test_dataset_and_tensors_give_identical_weights(blobs):
    problem = Shifted(EdgeCaseModule())
    tensor_result, dataset_result = (
        simulate(problem=problem, data=data, **SHORT_RUN)
        for data in (blobs, NoisyDataset(*blobs, noise=0))
    )
    assert is_bitwise_equal(dataset_result.weights, tensor_result.weights)


@pytest.mark.parametrize(
    "model", [EdgeCaseModule, lambda: with_layer(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)))]
)
def test_peers_match_simulator(blobs, model):
    options = {
        "problem": Shifted(model()),
        "data": NoisyDataset(*blobs, noise=0.1),
        "peer_timeout": 120,
    }
    options |= SHORT_RUN | {"steps": 20, "precision": "float64"}
    simulated = simulate(**options)
    for peer in run_peers(**options):
        torch.testing.assert_close(peer.weights, simulated.weights, atol=1e-9, rtol=0)
        assert peer.summary["test_loss"] == pytest.approx(simulated.summary["test_loss"])


def test_resume_with_batchnorm_and_dropout_is_bitwise_identical(blobs, tmp_path):
    model = with_layer(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)))
    model[0].bias.requires_grad_(False)
    options = {"problem": Shifted(model), "data": blobs} | SHORT_RUN
    simulate(**options | {"steps": 10, "out": tmp_path})
    resumed = simulate(**options, out=tmp_path, resume=True)
    assert is_bitwise_equal(resumed.weights, simulate(**options).weights)


def test_options_apply_to_subclass_with_custom_constructor(blobs):
    class CustomFair(Fair):
        def __init__(self):
            super().__init__("mlp")

    custom, built_in = (
        simulate(problem=problem, data=blobs, uniformity=0.1, **SHORT_RUN).dual
        for problem in (CustomFair(), Fair("mlp"))
    )
    assert is_bitwise_equal(custom, built_in)
    with pytest.raises(InputError, match="uniformity"):
        simulate(problem=CustomFair(), data=blobs, uniformity=-1, **SHORT_RUN)


def make_variables_with_shared_layer(self):
    return self.model, nn.Sequential(self.model.head)


def make_variables_with_sparse_buffer(self):
    self.model.register_buffer("edges", torch.eye(3).to_sparse())
    return self.model, torch.zeros(3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss": lambda _, x, y, batch: x(batch[0]).sum(1)}, r"loss\(\).*shape \(16,\)"),
        ({"loss": lambda _, x, y, batch: 1.0}, r"loss\(\).*got float"),
        ({"loss": lambda _, x, y, batch: x(batch[0]).sum().detach()}, "no gradient"),
        ({"loss": lambda _, x, y, batch: x(batch[0]).sum() * y.sum().log()}, "not finite"),
        ({"variables": lambda _: (nn.Linear(5, 3), torch.zeros(3))}, r"not fit the data.*\(6,\)"),
        ({"variables": lambda _: (nn.Linear(6, 2), torch.zeros(2))}, "not fit the data"),
        ({"variables": lambda _: nn.Linear(6, 3)}, r"variables\(\).*got \(Linear\)"),
        ({"variables": lambda _: (nn.LazyLinear(3), torch.zeros(3))}, "'weight' of a lazy layer"),
        ({"variables": lambda _: (nn.ReLU(), torch.zeros(3))}, "no trainable parameter"),
        ({"variables": make_variables_with_shared_layer}, "share a parameter"),
        ({"variables": make_variables_with_sparse_buffer}, "'edges'.*dense"),
        (
            {"loss": lambda self, x, y, batch: (self.model(batch[0]) + y).sum()},
            "use the argument x",
        ),
        ({"augment": False}, "augment .* got False"),
        ({"project": lambda _, y: y.sum()}, r"project\(\).*\(3,\).*got shape \(\)"),
        ({"metrics": lambda _, x, y, batch: {"all": x(batch[0])}}, r"metrics\(\).*'all'"),
        ({"metrics": lambda _, x, y, batch: 1.0}, r"metrics\(\).*got float"),
        ({"metric_specs": MetricSpec("test_loss", "minimize")}, "metric_specs .* got MetricSpec"),
        ({"metric_specs": ("test_loss",)}, "metric_specs .* got .*test_loss"),
        ({"metrics": lambda _, x, y, batch: {"status": 1.0}}, "itself reports 'status'"),
        ({"metrics": lambda _, x, y, batch: {"seconds": 1.0}}, "itself reports 'seconds'"),
    ],
)
def test_invalid_problem_is_rejected(blobs, overrides, message):
    problem = type("Faulty", (Shifted,), overrides)(EdgeCaseModule())
    with pytest.raises(InputError, match=message):
        simulate(problem=problem, data=blobs, **SHORT_RUN)
