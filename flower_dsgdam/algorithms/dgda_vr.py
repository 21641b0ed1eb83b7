"""DGDA-VR (Zhang et al. 2024): gradient tracking with SPIDER."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms import estimators
from flower_dsgdam.algorithms.method import Advice, Method, check_hyperparameter
from flower_dsgdam.algorithms.oracle import BatchSize, Oracle
from flower_dsgdam.algorithms.tracking import TrackingState
from flower_dsgdam.distributed.gossip import Gossip


@dataclass(frozen=True, kw_only=True)
class DgdaVr(Method[TrackingState]):
    """`z⁺ = Π(W z − α p)`; `p⁺ = W (p + u⁺ − u)`; `u` restarts every `restart_every` steps."""

    restart_every: int
    large_batch_size: BatchSize

    def init(self, z: Tensor, step: int, oracle: Oracle) -> TrackingState:
        return TrackingState.create(
            z, u=estimators.initialize_estimate(oracle, z, step, self.large_batch_size)
        )

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z_old, delta_u = oracle.scratch
        z_old.copy_(state.z)
        state.apply_mixed_update(oracle, self.step_size)
        restart_batch_size = self.large_batch_size if self._is_restart_step(step) else None
        state.p += estimators.update_spider(
            oracle, step, state.u, state.z, z_old, restart_batch_size, delta_u
        )
        gossip.start(state.communicated, state.mixing_delta).wait()
        state.p += state.mixing_deltas[-1]

    def get_step_variant(self, step: int, oracle: Oracle) -> bool:
        return self._is_restart_step(step)

    def _is_restart_step(self, step: int) -> bool:
        return (step + 1) % self.restart_every == 0

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        return super().defaults(advice) | {
            # SPIDER's error never decays, so a neural network restarts on STORM's time scale.
            "restart_every": 100 if advice.smoothness else round(2 / advice.storm_weight),
            "large_batch_size": advice.large_batch_size,
        }

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        return super().paper(advice) | {"restart_every": 100, "large_batch_size": "full"}

    def check(self, advice: Advice) -> None:
        super().check(advice)
        check_hyperparameter("restart-every", self.restart_every, self.restart_every >= 1, ">= 1")
