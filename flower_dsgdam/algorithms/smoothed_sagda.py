"""Smoothed-SAGDA (Yang et al. 2022), the single-worker method that the paper builds on."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms.method import (
    PAPER_KAPPA,
    PAPER_STEP_SIZE,
    Advice,
    Method,
    check_hyperparameter,
)
from flower_dsgdam.algorithms.oracle import ONLY_X, ONLY_Y, Oracle
from flower_dsgdam.algorithms.state import stored_as
from flower_dsgdam.distributed.gossip import Gossip

DUAL_STREAM = 2
"""The sampling stream of the batch that updates y."""


@dataclass
class SmoothedSagdaState:
    z: Tensor = stored_as("z")
    z_hat: Tensor = stored_as("z_hat")


@dataclass(frozen=True, kw_only=True)
class SmoothedSagda(Method[SmoothedSagdaState]):
    """Alternating updates: first x, then y on an independent batch:

    x⁺ = x − α (∇ₓf(x, y; ξ) + γ (x − x̂))
    y⁺ = Π(y + α ∇ᵧf(x⁺, y; ξ′))
    x̂⁺ = x̂ + β̂ (x⁺ − x̂)
    """

    gamma: float = 0.01
    beta_hat: float = 0.1

    max_workers = 1

    def init(self, z: Tensor, step: int, oracle: Oracle) -> SmoothedSagdaState:
        return SmoothedSagdaState(z, z.clone())

    def step(self, state: SmoothedSagdaState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z, update = state.z, oracle.scratch[0]
        update.copy_(state.z_hat).sub_(z).mul_(oracle.rate(self.step_size * ONLY_X * self.gamma))
        z += oracle.add_fields(update, oracle.draw(step), (-self.step_size * ONLY_X, z))
        batch = oracle.draw(step, stream=DUAL_STREAM)
        z += oracle.add_fields(update.zero_(), batch, (-self.step_size * ONLY_Y, z))
        state.z_hat.lerp_(oracle.project(z), self.beta_hat)

    def get_step_variant(self, step: int, oracle: Oracle) -> int:
        return 0

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        return {"step_size": PAPER_STEP_SIZE / PAPER_KAPPA**0.5}

    def check(self, advice: Advice) -> None:
        super().check(advice)
        check_hyperparameter("gamma", self.gamma, self.gamma >= 0, ">= 0")
        check_hyperparameter("beta-hat", self.beta_hat, 0 < self.beta_hat <= 1, "in (0, 1]")
