"""Quadratic games with a known solution, for tests and for measuring convergence rates."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from flower_dsgdam.algorithms.method import check_hyperparameter
from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.problems.problem import Problem

ROWS_PER_WORKER = 100


class Vector(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))


@dataclass
class Quadratic(Problem):
    """`Σᵢ (c/2) xᵢ² + xᵢ yᵢ − (μᵢ/2) yᵢ²`, shifted so that the solution is x = y = (1, …, 1).

    `c` is the `curvature`, and the μᵢ range from `1 / condition` to 1. Each row adds a linear term
    of magnitude `noise`. `skew` gives each worker a different linear term and scale factor. These
    cancel in the mean over all workers, so they change the local objectives but not the solution.
    """

    dimension: int = 4
    condition: float = 10.0
    curvature: float = 1.0
    skew: float = 0.0
    noise: float = 0.0

    metric_specs = (MetricSpec("distance", MetricDirection.MINIMIZE, MetricScale.LOGARITHMIC),)

    def __post_init__(self) -> None:
        check_hyperparameter("dimension", self.dimension, self.dimension >= 1, ">= 1")
        check_hyperparameter("condition", self.condition, self.condition >= 1, ">= 1")
        check_hyperparameter("skew", self.skew, self.skew >= 0, ">= 0")
        check_hyperparameter("noise", self.noise, self.noise >= 0, ">= 0")

    def data(self, worker: int, workers: int) -> Batch:
        """Each row has a scale factor and the coefficients of a linear term."""
        coefficient_count = 2 * self.dimension
        noise = np.random.default_rng(worker).normal(size=(ROWS_PER_WORKER, coefficient_count))
        # The cosines of equally spaced angles sum to zero over the workers.
        angles = 2 * np.pi * worker / workers + np.arange(1 + coefficient_count)
        offsets = np.cos(angles) * self.skew * (workers > 1)
        factors = np.full(ROWS_PER_WORKER, 1 + offsets[0] / (1 + self.skew) / 2)
        coefficients = offsets[1:] + self.noise * (noise - noise.mean(0))
        return torch.tensor(factors), torch.tensor(coefficients)

    def variables(self) -> tuple[Vector, Tensor]:
        return Vector(self.dimension), torch.zeros(self.dimension)

    def loss(self, x: Vector, y: Tensor, batch: Batch) -> Tensor:
        factors, coefficients = batch
        u, v = x.weight - 1, y - 1
        mu = torch.logspace(-1, 0, len(y), self.condition, dtype=y.dtype, device=y.device)
        quadratic_term = (self.curvature / 2 * u * u + u * v - mu / 2 * v * v).sum()
        return factors.mean() * quadratic_term + (coefficients.mean(0) * torch.cat([u, v])).sum()

    def evaluate(self, x: Vector, y: Tensor, test: EvaluationShard) -> dict[str, float]:
        return {"distance": float((torch.cat([x.weight, y]) - 1).norm())}
