"""Smoothed²-DSGDAM: Algorithm 1 of the paper."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flower_dsgdam.algorithms import estimators
from flower_dsgdam.algorithms.method import PAPER_KAPPA, Advice, Method, check_hyperparameter
from flower_dsgdam.algorithms.oracle import BatchSize, Oracle, Pair
from flower_dsgdam.algorithms.tracking import TrackingState
from flower_dsgdam.distributed.gossip import Gossip


@dataclass(frozen=True, kw_only=True)
class Smoothed2Dsgdam(Method[TrackingState]):
    """With `H(z, ẑ; ξ) = G(z; ξ) + γ (z − ẑ)`, and `step_size = ηβ`::

        z⁺ = z + η (Π(W z − β p) − z)
        ẑ⁺ = ẑ + η (W ẑ − ẑ + β̂ (z⁺ − ẑ))
        u⁺ = (1 − ρη²) (u − H(z, ẑ; ξ)) + H(z⁺, ẑ⁺; ξ)
        p⁺ = W p + u⁺ − u

    The y parts of `u` and `p` are the paper's `−v` and `−q`.
    """

    eta: float = 0.5
    beta_hat: Pair = Pair(0.1, 0.1)
    gamma: Pair = Pair(0.01, 0.01)
    rho_eta2: Pair
    first_batch_size: BatchSize | None = None

    step_aliases = ("beta",)

    def init(self, z: Tensor, step: int, oracle: Oracle) -> TrackingState:
        return TrackingState.create(
            z, z, u=estimators.initialize_estimate(oracle, z, step, self.first_batch_size)
        )

    def step(self, state: TrackingState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        (z, z_hat, p), (_, delta_z_hat, delta_p) = state.vectors, state.mixing_deltas
        z_old, delta_u = oracle.scratch
        gamma = oracle.rate(self.gamma)

        z_old.copy_(z)
        torch.sub(z, z_hat, out=delta_u).mul_(oracle.rate(self.gamma * (self.rho_eta2 - 1)))
        state.apply_mixed_update(oracle, self.step_size, self.eta)
        z_hat.lerp_(z, oracle.rate(self.beta_hat * self.eta)).add_(delta_z_hat, alpha=self.eta)

        # z⁺, ẑ⁺ and p are final here, so their exchange overlaps the gradient computation.
        exchange = gossip.start(state.communicated, state.mixing_delta)
        delta_u.addcmul_(z, gamma).addcmul_(z_hat, gamma, value=-1)
        estimators.update_storm(
            oracle, oracle.draw(step), state.u, z, z_old, self.rho_eta2, delta_u
        )
        exchange.wait()
        p.add_(delta_p).add_(delta_u)

    def get_step_variant(self, step: int, oracle: Oracle) -> int:
        return 0

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        return {
            "step_size": advice.step_size(advice.tracking_stiffness(cls.eta)),
            "rho_eta2": advice.storm_weight,
        }

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        return {"beta": 0.1 / PAPER_KAPPA**0.5, "eta": 0.1, "rho_eta2": 0.01}

    @classmethod
    def resolve_aliases(cls, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        for variable in "xy":
            if (beta := hyperparameters.pop(f"beta_{variable}", None)) is not None:
                hyperparameters[f"step_size_{variable}"] = hyperparameters["eta"] * beta
        return hyperparameters

    def check(self, advice: Advice) -> None:
        eta, rho_eta2, beta_hat = self.eta, self.rho_eta2, self.beta_hat
        check_hyperparameter("eta", eta, 0 < eta <= 1, "in (0, 1]")
        super().check(advice)
        check_hyperparameter("gamma", self.gamma, self.gamma.min >= 0, ">= 0")
        check_hyperparameter(
            "rho-eta2", rho_eta2, 0 < rho_eta2.min <= rho_eta2.max < 1, "in (0, 1)"
        )
        check_hyperparameter("beta-hat", beta_hat, beta_hat.min > 0, "> 0")
        check_hyperparameter(
            "beta-hat", beta_hat, beta_hat.max * eta < 1, f"such that beta-hat × eta ({eta}) < 1"
        )
        lambda_min = advice.topology.min_eigenvalue
        check_hyperparameter(
            "beta-hat",
            beta_hat,
            eta * (1 - lambda_min + beta_hat.max) < 2,
            f"such that eta ({eta}) × ({1 - lambda_min:.3g} + beta-hat) < 2 on this graph",
        )
