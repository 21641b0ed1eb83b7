"""DM-HSGD (Xian et al. 2021) and DM-GDA (Huang and Chen 2023): gradient tracking with STORM."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms import estimators
from flower_dsgdam.algorithms.method import Advice, Method, check_hyperparameter
from flower_dsgdam.algorithms.oracle import BatchSize, Oracle, Pair
from flower_dsgdam.algorithms.tracking import TrackingState
from flower_dsgdam.distributed.gossip import Gossip


@dataclass(frozen=True, kw_only=True)
class _TrackedStorm(Method[TrackingState]):
    storm_weight: Pair
    first_batch_size: BatchSize | None = None

    def init(self, z: Tensor, step: int, oracle: Oracle) -> TrackingState:
        return TrackingState.create(
            z, u=estimators.initialize_estimate(oracle, z, step, self.first_batch_size)
        )

    def update_tracker(
        self, state: TrackingState, z_old: Tensor, step: int, oracle: Oracle
    ) -> None:
        """Add `u⁺ − u` to `p`."""
        batch, delta_u = oracle.draw(step), oracle.scratch[1].zero_()
        state.p += estimators.update_storm(
            oracle, batch, state.u, state.z, z_old, self.storm_weight, delta_u
        )

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        return super().defaults(advice) | {"storm_weight": advice.storm_weight}

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        return super().paper(advice) | {"storm_weight": 0.01}

    def check(self, advice: Advice) -> None:
        super().check(advice)
        weight = self.storm_weight
        check_hyperparameter("storm-weight", weight, 0 < weight.min <= weight.max <= 1, "in (0, 1]")


@dataclass(frozen=True, kw_only=True)
class DmHsgd(_TrackedStorm):
    """`z⁺ = Π(W (z − α p))`; `p⁺ = W (p + u⁺ − u)`."""

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z_old = oracle.scratch[0].copy_(state.z)
        oracle.project(
            gossip.mix(state.apply_local_update(oracle, self.step_size), state.mixing_deltas[0])
        )
        self.update_tracker(state, z_old, step, oracle)
        gossip.mix(state.p, state.mixing_deltas[-1])

    def get_step_variant(self, step: int, oracle: Oracle) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class DmGda(_TrackedStorm):
    """`z⁺ = z + η (Π(W z − α p) − z)`; `p⁺ = W (p + u⁺ − u)`. `step_size` is `ηα`."""

    eta: float = 0.5

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z_old = oracle.scratch[0].copy_(state.z)
        state.apply_mixed_update(oracle, self.step_size, self.eta)
        self.update_tracker(state, z_old, step, oracle)
        gossip.start(state.communicated, state.mixing_delta).wait()
        state.p += state.mixing_deltas[-1]

    def get_step_variant(self, step: int, oracle: Oracle) -> int:
        return 0

    def check(self, advice: Advice) -> None:
        super().check(advice)
        check_hyperparameter("eta", self.eta, 0 < self.eta <= 1, "in (0, 1]")
