"""The time of a simulator step with a small user-defined model, and with ResNet-18.

The data is random, since a step's cost does not depend on it.
"""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchvision.models import resnet18

from benchmarks.timing import (
    BenchmarkResult,
    Repeat,
    make_overhead_result,
    make_speedup_result,
    print_results,
    time_interleaved,
)
from flower_dsgdam import Problem
from flower_dsgdam.models.builtin import build_model
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec

ROW_COUNT, FEATURE_COUNT = 32_561, 123
"""As in a9a."""


class CustomAuc(Problem):
    """The AUC objective as a user would write it, so that no closed form applies."""

    def __init__(self, model: nn.Module, positive_fraction: float) -> None:
        self.model, self.positive_fraction = model, positive_fraction

    def variables(self) -> tuple[nn.ModuleDict, Tensor]:
        centers = nn.ParameterList([torch.zeros(2)])
        return nn.ModuleDict({"score": self.model, "centers": centers}), torch.zeros(1)

    def loss(self, x: Any, y: Tensor, batch: tuple[Tensor, ...]) -> Tensor:
        inputs, positive = batch
        scores, (a, b) = x["score"](inputs).squeeze(1), x["centers"][0]
        positive_fraction = self.positive_fraction
        positive_losses = (1 - positive_fraction) * ((scores - a) ** 2 - 2 * (1 + y) * scores)
        negative_losses = positive_fraction * ((scores - b) ** 2 + 2 * (1 + y) * scores)
        row_losses = torch.where(positive == 1, positive_losses, negative_losses)
        return row_losses.mean() - positive_fraction * (1 - positive_fraction) * y.square().sum()


class WorkerLoop:
    """Smoothed²-DSGDAM on a ring, with one module per worker and one autograd call per gradient."""

    def __init__(
        self, problem: Problem, data: tuple[Tensor, ...], worker_count: int, batch_size: int
    ) -> None:
        self.problem, self.batch_size = problem, batch_size
        self.shards = list(
            zip(*(tensor.tensor_split(worker_count) for tensor in data), strict=True)
        )
        self.device = data[0].device
        self.variables_by_worker = [
            tuple(variable.to(self.device) for variable in deepcopy(problem.variables()))
            for _ in range(worker_count)
        ]
        x, y = self.variables_by_worker[0]
        start = parameters_to_vector([*x.parameters(), y.requires_grad_()]).detach()
        self.states = [(start, start, 0 * start, 0 * start)] * worker_count

    def compute_gradient_field(
        self, worker: int, z: Tensor, z_hat: Tensor, batch: tuple[Tensor, ...]
    ) -> Tensor:
        x, y = self.variables_by_worker[worker]
        parameters = [*x.parameters(), y.requires_grad_()]
        vector_to_parameters(z, parameters)
        *x_gradients, y_gradient = torch.autograd.grad(self.problem.loss(x, y, batch), parameters)
        return parameters_to_vector([*x_gradients, -y_gradient]) + 0.01 * (z - z_hat)

    def run_steps(self, count: int) -> None:
        for _ in range(count):
            self.states = [self.compute_next_state(worker) for worker in range(len(self.states))]

    def compute_next_state(self, worker: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z, z_hat, p, u = local = self.states[worker]
        left, right = self.states[worker - 1], self.states[(worker + 1) % len(self.states)]
        mixed_z, mixed_hat, mixed_p = (
            (left[index] + local[index] + right[index]) / 3 for index in range(3)
        )
        indices = torch.randint(len(self.shards[worker][0]), (self.batch_size,), device=self.device)
        batch = tuple(tensor[indices] for tensor in self.shards[worker])
        new_z = z.lerp(mixed_z - 0.01 * p, 0.5)
        new_hat = z_hat + 0.5 * (mixed_hat - z_hat + 0.1 * (new_z - z_hat))
        new_u = 0.5 * (u - self.compute_gradient_field(worker, z, z_hat, batch))
        new_u += self.compute_gradient_field(worker, new_z, new_hat, batch)
        return new_z, new_hat, mixed_p + new_u - u, new_u


def make_simulator_repeat(**options: Any) -> Repeat:
    trainer = build_simulation_trainer(resolve_run_spec({"topology": "ring"} | options))
    return trainer.setup().executor.run_steps


def measure_small_model(name: str, model: nn.Module) -> BenchmarkResult:
    data = torch.randn(ROW_COUNT, FEATURE_COUNT), (torch.rand(ROW_COUNT) < 0.24).float()
    problem = CustomAuc(model, 0.24)
    candidates = [
        make_simulator_repeat(
            problem=problem, data=data, workers=10, batch_size=100, step_size=0.005
        ),
        WorkerLoop(problem, data, worker_count=10, batch_size=100).run_steps,
    ]
    label = f"a user-defined {name}, K = 10, batch 100, against a per-worker autograd loop"
    return make_speedup_result(label, *time_interleaved(candidates, [50, 50]), "ms/step", 5)


def measure_resnet() -> Iterator[BenchmarkResult]:
    images, classes = torch.randn(1024, 3, 32, 32), torch.arange(1024) % 10

    def compute_bare_gradients(model: nn.Module, count: int) -> None:
        for start in range(0, count * 16 * 32, 32):
            model.zero_grad()
            batch = slice(start % 1024, start % 1024 + 32)
            cross_entropy(model(images[batch]), classes[batch]).backward()

    options = {"problem": "fair", "model": "resnet18", "workers": 8, "batch_size": 32}
    candidates = [
        make_simulator_repeat(data=(images, classes), **options),
        partial(compute_bare_gradients, resnet18(num_classes=10)),
        # The built-in model skips kernel taps that cover only padding, so this is the overhead.
        partial(compute_bare_gradients, build_model("resnet18", (3, 32, 32), 10)),
    ]
    measured, *baselines = time_interleaved(candidates, [1] * len(candidates), round_count=5)
    for module, time in zip(
        ("torchvision's module", "the built-in module"), baselines, strict=True
    ):
        label = f"ResNet-18, K = 8, batch 32, against 16 bare gradients of {module}"
        yield make_overhead_result(label, measured, time, "ms/step", 1.15)


def run_benchmark() -> Iterator[BenchmarkResult]:
    torch.manual_seed(0)
    yield measure_small_model("linear model", nn.Linear(FEATURE_COUNT, 1))
    mlp = nn.Sequential(nn.Linear(FEATURE_COUNT, 16), nn.ReLU(), nn.Linear(16, 1))
    yield measure_small_model("two-layer network", mlp)
    yield from measure_resnet()


if __name__ == "__main__":
    print_results(run_benchmark())
