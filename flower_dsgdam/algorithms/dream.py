"""DREAM (Chen et al. 2024): gradient tracking with PAGE and accelerated mixing."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms import estimators
from flower_dsgdam.algorithms.method import (
    PAPER_KAPPA,
    PAPER_STEP_SIZE,
    Advice,
    Method,
    check_hyperparameter,
)
from flower_dsgdam.algorithms.oracle import BatchSize, Oracle, Pair
from flower_dsgdam.algorithms.tracking import TrackingState
from flower_dsgdam.distributed.gossip import Gossip


@dataclass(frozen=True, kw_only=True)
class Dream(Method[TrackingState]):
    """`z⁺ = FM(Π(z − α p))`; `p⁺ = FM(p + u⁺ − u)`; `u` restarts at shared random steps."""

    restart_probability: float
    large_batch_size: BatchSize
    mix_rounds: int
    mix_momentum: float

    def init(self, z: Tensor, step: int, oracle: Oracle) -> TrackingState:
        return TrackingState.create(
            z, u=estimators.initialize_estimate(oracle, z, step, self.large_batch_size)
        )

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z_old, delta_u = oracle.scratch
        z_old.copy_(state.z)
        oracle.project(state.apply_local_update(oracle, self.step_size))
        self.apply_fast_mix(state.z, state, gossip)
        restart_batch_size = self.large_batch_size if self._is_restart_step(step, oracle) else None
        state.p += estimators.update_spider(
            oracle, step, state.u, state.z, z_old, restart_batch_size, delta_u
        )
        self.apply_fast_mix(state.p, state, gossip)

    def get_step_variant(self, step: int, oracle: Oracle) -> bool:
        return self._is_restart_step(step, oracle)

    def _is_restart_step(self, step: int, oracle: Oracle) -> bool:
        return oracle.coin(step) < self.restart_probability

    def apply_fast_mix(self, v: Tensor, state: TrackingState, gossip: Gossip) -> None:
        """FastMix: rounds of `v⁺ = (1 + θ) W v − θ v⁻`, computed as the increment `v⁺ − v`."""
        mixing_delta, increment = state.mixing_deltas
        increment.zero_()
        for _ in range(self.mix_rounds):
            gossip.start(v, mixing_delta).wait()
            v += increment.mul_(self.mix_momentum).add_(mixing_delta, alpha=1 + self.mix_momentum)

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        root = math.sqrt(1 - advice.topology.second_largest_eigenvalue_modulus**2)
        return super().defaults(advice) | {
            "restart_probability": (
                _compute_paper_restart_probability(advice)
                if advice.smoothness
                else advice.storm_weight / 2
            ),
            "large_batch_size": advice.large_batch_size,
            "mix_rounds": math.ceil(advice.topology.spectral_gap**-0.5 - 1e-9),
            "mix_momentum": (1 - root) / (1 + root),
        }

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        return {
            "step_size": Pair(PAPER_STEP_SIZE / PAPER_KAPPA**2, PAPER_STEP_SIZE),
            "restart_probability": _compute_paper_restart_probability(advice),
            "large_batch_size": "full",
        }

    def check(self, advice: Advice) -> None:
        super().check(advice)
        probability, momentum = self.restart_probability, self.mix_momentum
        check_hyperparameter("restart-probability", probability, 0 < probability <= 1, "in (0, 1]")
        check_hyperparameter("mix-rounds", self.mix_rounds, self.mix_rounds >= 1, ">= 1")
        check_hyperparameter("mix-momentum", momentum, 0 <= momentum < 1, "in [0, 1)")


def _compute_paper_restart_probability(advice: Advice) -> float:
    return 1 / math.sqrt(advice.batch_rows * len(advice.topology.names))
