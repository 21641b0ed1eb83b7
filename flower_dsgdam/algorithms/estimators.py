"""Gradient estimators. Each update modifies `u` in place and returns `u⁺ − u` for the tracker."""

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT, BatchKey, BatchSize, Oracle, Pair

INIT_STREAM = 1
"""The sampling stream of the initial batch."""


def initialize_estimate(
    oracle: Oracle, z: Tensor, step: int, batch_size: BatchSize | None = None
) -> Tensor:
    """`u = G(z; ξ)` on the initial batch."""
    return oracle.add_fields(
        torch.zeros_like(z), oracle.draw(step, batch_size, INIT_STREAM), (UNIT_WEIGHT, z)
    )


def update_minibatch(
    oracle: Oracle, batch: BatchKey, u: Tensor, z: Tensor, delta: Tensor
) -> Tensor:
    """`u⁺ = G(z⁺; ξ)`."""
    oracle.add_fields(torch.neg(u, out=delta), batch, (UNIT_WEIGHT, z))
    u += delta
    return delta


def update_storm(
    oracle: Oracle,
    batch: BatchKey,
    u: Tensor,
    z: Tensor,
    z_old: Tensor,
    weight: Pair,
    delta: Tensor,
) -> Tensor:
    """`u⁺ = (1 − weight) (u − G(z; ξ)) + G(z⁺; ξ)`, plus the initial value of `delta`."""
    delta.addcmul_(u, oracle.rate(weight), value=-1)
    oracle.add_fields(delta, batch, (UNIT_WEIGHT, z), (weight - 1, z_old))
    u += delta
    return delta


def update_spider(
    oracle: Oracle,
    step: int,
    u: Tensor,
    z: Tensor,
    z_old: Tensor,
    restart_batch_size: BatchSize | None,
    delta: Tensor,
) -> Tensor:
    """SPIDER and PAGE: `u⁺ = u + G(z⁺; ξ) − G(z; ξ)`, or `G(z⁺; ξ)` if `restart_batch_size`."""
    if restart_batch_size:
        return update_minibatch(oracle, oracle.draw(step, restart_batch_size), u, z, delta)
    return update_storm(oracle, oracle.draw(step), u, z, z_old, Pair(0.0, 0.0), delta.zero_())
