"""The oracles' gradient fields, against autograd on the user's original module."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from flower_dsgdam import Pair
from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT
from flower_dsgdam.oracles.autograd import LoopedOracle
from flower_dsgdam.oracles.vmap import VmapOracle
from tests.support.example_problems import EdgeCaseModule, Shifted, with_layer


class Branching(EdgeCaseModule):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Penalized(Shifted):
    def loss(self, x, y, batch):
        inputs = batch[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(x(inputs).sum(), inputs, create_graph=True)
        return super().loss(x, y, batch) + gradient.square().mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.cell(inputs.unflatten(1, (3, 2)))[0][:, -1]


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, padding_idx=0)

    def forward(self, inputs):
        return self.table((inputs > 0).long()).sum(1)


class ModifiesInputs(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.div_(2 if inputs.sum() > 0 else 3))


def compute_reference_field(problem, point, batch):
    x, y = deepcopy(problem.variables())
    parameters = [p for p in x.double().parameters() if p.requires_grad]
    parameters.append(y := y.double().requires_grad_())
    vector_to_parameters(point.clone(), parameters)
    loss = problem.loss(x, y, [tensor.clone() for tensor in batch])
    *x_gradients, y_gradient = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return parameters_to_vector([*x_gradients, -y_gradient])


@pytest.mark.parametrize(
    ("problem_class", "model", "oracle_class"),
    [
        (Shifted, EdgeCaseModule, VmapOracle),
        (Shifted, Branching, LoopedOracle),
        (Shifted, Recurrent, LoopedOracle),
        (Shifted, Padded, LoopedOracle),
        (Shifted, lambda: ModifiesInputs(6, 3), LoopedOracle),
        (Penalized, EdgeCaseModule, LoopedOracle),
        (Shifted, lambda: with_layer(nn.BatchNorm1d(8)), LoopedOracle),
    ],
)
def test_add_fields_matches_autograd(make_executor, blobs, problem_class, model, oracle_class):
    problem = problem_class(model())
    oracle = make_executor(problem=problem, data=blobs, test=blobs, precision="float64").oracle
    assert type(oracle) is oracle_class
    new, old = (torch.randn_like(oracle.allocate_parameters()) for _ in range(2))
    batch_key = oracle.draw(7)
    total = oracle.add_fields(
        oracle.allocate_parameters(), batch_key, (UNIT_WEIGHT, new), (Pair(-0.5, 0.25), old)
    )

    ((indices, _, _),) = oracle.sampler.iter_microbatches(batch_key, 16)
    for worker in range(3):
        batch = oracle.dataset.get_batch(indices[worker])
        new_field, old_field = (
            compute_reference_field(problem, z[worker], batch) for z in (new, old)
        )
        expected = new_field + torch.cat([-0.5 * old_field[:-3], 0.25 * old_field[-3:]])
        torch.testing.assert_close(total[worker], oracle.weights[worker] * expected)


def test_vmap_restores_module_parameters(make_executor, blobs):
    executor = make_executor(problem=Shifted(EdgeCaseModule()), data=blobs)
    executor.run_steps(1)
    module = executor.oracle.module
    assert [id(p) for p in module.x.parameters() if p.requires_grad] == [
        *map(id, module.trainable_parameters[:-1])
    ]


@pytest.mark.parametrize("microbatch_size", [7, 1000])
def test_full_batches_of_unequal_shards_give_global_gradient(make_executor, blobs, microbatch_size):
    problem, (inputs, classes) = Shifted(EdgeCaseModule()), blobs
    shards = list(zip(inputs.split([150, 70, 20]), classes.split([150, 70, 20]), strict=True))
    options = {"data": shards, "test": blobs, "batch_size": "full", "precision": "float64"}
    oracle = make_executor(problem=problem, **options).oracle
    oracle.microbatch_size = microbatch_size
    z = oracle.allocate_parameters() + oracle.module.get_flat_parameters()
    fields = oracle.add_fields(oracle.allocate_parameters(), oracle.draw(0), (UNIT_WEIGHT, z))
    torch.testing.assert_close(
        fields.mean(0), compute_reference_field(problem, z[0], (inputs.double(), classes))
    )


def test_dropout_mask_is_shared_within_step_and_differs_across_steps(make_executor, blobs):
    problem = Shifted(with_layer(nn.Dropout(0.5)))
    oracle = make_executor(problem=problem, data=[blobs] * 3, test=blobs, batch_size="full").oracle
    z = oracle.allocate_parameters() + oracle.module.get_flat_parameters()

    def compute_field(step, *terms):
        return oracle.add_fields(oracle.allocate_parameters(), oracle.draw(step), *terms)

    assert not compute_field(1, (UNIT_WEIGHT, z), (-UNIT_WEIGHT, z)).any()
    first, second = compute_field(1, (UNIT_WEIGHT, z)), compute_field(2, (UNIT_WEIGHT, z))
    assert not torch.allclose(first, second)
    assert not torch.allclose(first[0], first[1]), "the workers share a mask"


def test_batchnorm_updates_only_at_first_point(make_executor, blobs):
    model = with_layer(nn.BatchNorm1d(8))
    oracle = make_executor(problem=Shifted(model), data=blobs).oracle
    new = oracle.allocate_parameters() + oracle.module.get_flat_parameters()
    oracle.add_fields(
        oracle.allocate_parameters(), oracle.draw(0), (UNIT_WEIGHT, new), (-UNIT_WEIGHT, new + 5)
    )

    ((indices, _, _),) = oracle.sampler.iter_microbatches(oracle.draw(0), 16)
    model(oracle.dataset.get_batch(indices[1])[0])
    expected = torch.cat([buffer.flatten().double() for buffer in model.buffers()])
    torch.testing.assert_close(oracle.buffers[1], expected)
    assert new.shape[1] == len(parameters_to_vector(model.parameters())) + 3


def test_large_model_uses_looped_oracle_without_copying_state(make_executor, blobs):
    model = nn.Sequential(nn.Linear(6, 20_000), nn.Linear(20_000, 3))
    executor = make_executor(problem=Shifted(model), data=blobs, step_size=1e-4)
    assert type(executor.oracle) is LoopedOracle
    executor.run_steps(1)
    with torch.profiler.profile(profile_memory=True) as profile:
        executor.run_steps(1)
    state = executor.state.z
    # The hidden layer's outputs must be the largest allocation of a step.
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < state.nbytes
