"""Estimates the smoothness of the objective from gradients alone, without pooling any rows."""

import numpy as np
import torch
from scipy.linalg import eigvalsh_tridiagonal
from torch import Tensor
from torch.nn.functional import normalize

from flower_dsgdam.algorithms.method import Smoothness
from flower_dsgdam.algorithms.oracle import BatchKey, Pair
from flower_dsgdam.distributed.group import ReduceOp, WorkerGroup
from flower_dsgdam.oracles.base import StochasticOracle

ITERATION_COUNT = 8
FINITE_DIFFERENCE_STEP = 0.1
"""With a much smaller step, float32 rounding would dominate the difference of two gradients."""
TRIAL_BATCH_COUNT = 3
TRIAL_STREAM = 5
MIN_SMOOTHNESS = 1e-6


def estimate_smoothness(
    oracle: StochasticOracle, group: WorkerGroup, z: Tensor, probe_batch: BatchKey, batch_rows: int
) -> Smoothness:
    """The smoothness at `z` on `probe_batch`, for a run whose batches have `batch_rows` rows."""
    start = normalize(z.new_tensor(np.random.default_rng(0).normal(size=(1, z.shape[1]))))
    pooled = _estimate_global(oracle, group, z, start, probe_batch)

    maxima = [_estimate_local(oracle, z, start, probe_batch), float(oracle.weights.max())]
    moments = oracle.compute_curvature_moments() if oracle.batch_size != "full" else (0.0, 1.0)
    if moments is None:
        trials = (oracle.draw(index, stream=TRIAL_STREAM) for index in range(TRIAL_BATCH_COUNT))
        maxima.append(max(_estimate_local(oracle, z, start, trial) for trial in trials))
    totals = group.all_reduce_coalesced(
        {
            "moments": (torch.tensor(moments or (0.0, 1.0), dtype=torch.float64), ReduceOp.SUM),
            "maxima": (torch.tensor(maxima, dtype=torch.float64), ReduceOp.MAX),
        }
    )
    square_sum, plain_sum = totals["moments"].tolist()
    local, max_weight, *measured = totals["maxima"].tolist()
    batch = measured[0] if measured else max_weight * square_sum / plain_sum / batch_rows
    return Smoothness(max(pooled, MIN_SMOOTHNESS), local, batch)


def _compute_hessian_product(
    oracle: StochasticOracle, z: Tensor, direction: Tensor, batch: BatchKey
) -> Tensor:
    """The field's Jacobian is the Hessian with its y rows negated, so both have the same norm."""
    weight = Pair(1 / FINITE_DIFFERENCE_STEP, 1 / FINITE_DIFFERENCE_STEP)
    terms = (weight, z + FINITE_DIFFERENCE_STEP * direction), (-weight, z)
    product = oracle.add_fields(torch.zeros_like(z), batch, *terms)
    product[:, oracle.x_size :].neg_()
    return product


def _estimate_local(
    oracle: StochasticOracle, z: Tensor, direction: Tensor, batch: BatchKey
) -> float:
    """The power method, on each worker's own Hessian."""
    for _ in range(ITERATION_COUNT):
        direction = _compute_hessian_product(oracle, z, normalize(direction), batch)
    return float(direction.norm(dim=1).max())


def _estimate_global(
    oracle: StochasticOracle, group: WorkerGroup, z: Tensor, start: Tensor, batch: BatchKey
) -> float:
    """Lanczos on the mean Hessian. It needs fewer reductions than the power method."""
    basis = [start[0].double().cpu().numpy()]
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    while True:
        local_products = _compute_hessian_product(oracle, z, z.new_tensor(basis[-1]), batch)
        product = (
            group.all_reduce(local_products.double().sum(0).cpu()).numpy() / group.worker_count
        )
        # Plain sums, because BLAS may round differently on different hosts.
        product_norm = float(np.sqrt(np.square(product).sum()))
        diagonal.append(float((product * basis[-1]).sum()))
        for vector in basis:
            product = product - (product * vector).sum() * vector
        residual_norm = float(np.sqrt(np.square(product).sum()))
        if len(basis) == ITERATION_COUNT or residual_norm <= 1e-3 * product_norm:
            return float(np.abs(eigvalsh_tridiagonal(diagonal, off_diagonal)).max())
        off_diagonal.append(residual_norm)
        basis.append(product / residual_norm)
