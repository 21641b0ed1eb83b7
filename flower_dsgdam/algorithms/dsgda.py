"""DSGDA (Tsaknakis et al. 2020), with stochastic gradients."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms import estimators
from flower_dsgdam.algorithms.method import Advice, Method
from flower_dsgdam.algorithms.oracle import Oracle
from flower_dsgdam.algorithms.tracking import TrackingState
from flower_dsgdam.distributed.gossip import Gossip


@dataclass(frozen=True, kw_only=True)
class Dsgda(Method[TrackingState]):
    """`z⁺ = Π(W z − α p)`; `u⁺ = G(z⁺; ξ)`; `p⁺ = W p + u⁺ − u`."""

    def init(self, z: Tensor, step: int, oracle: Oracle) -> TrackingState:
        return TrackingState.create(z, u=estimators.initialize_estimate(oracle, z, step))

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        state.apply_mixed_update(oracle, self.step_size)
        exchange = gossip.start(state.communicated, state.mixing_delta)
        delta_u = estimators.update_minibatch(
            oracle, oracle.draw(step), state.u, state.z, oracle.scratch[0]
        )
        exchange.wait()
        state.p.add_(state.mixing_deltas[-1]).add_(delta_u)

    def get_step_variant(self, step: int, oracle: Oracle) -> int:
        return 0

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        return {"step_size": advice.step_size(advice.tracking_stiffness())}
