"""Local SGDA and Local SGDA+ (Deng and Mahdavi 2021). Their τ is the run's `local_steps`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms.method import Advice, Method, StateT, check_hyperparameter
from flower_dsgdam.algorithms.oracle import ONLY_X, ONLY_Y, Oracle, Pair, WeightedPoint
from flower_dsgdam.algorithms.state import stored_as
from flower_dsgdam.distributed.gossip import Gossip


@dataclass
class LocalSgdaState:
    z: Tensor = stored_as("z")


@dataclass
class LocalSgdaPlusState(LocalSgdaState):
    z_tilde: Tensor = stored_as("z_tilde")
    """The snapshot x̃, concatenated with the current y."""


@dataclass(frozen=True, kw_only=True)
class _LocalSteps(Method[StateT]):
    decay: float = 0.0
    """The step size is `α / (1 + decay · t)`.

    The paper's `8 / (μ (t + a))` is `α = 8/(μa)` and `decay = 1/a`.
    """

    uses_global_average = True
    default_local_steps = 10

    def get_update_scale(self, step: int) -> Pair:
        return self.step_size * (-1 / (1 + self.decay * step))

    def apply_update(
        self, z: Tensor, step: int, oracle: Oracle, gossip: Gossip, *terms: WeightedPoint
    ) -> None:
        z += oracle.add_fields(oracle.scratch[0].zero_(), oracle.draw(step), *terms)
        gossip.average(oracle.project(z))

    def check(self, advice: Advice) -> None:
        super().check(advice)
        check_hyperparameter("decay", self.decay, self.decay >= 0, ">= 0")


@dataclass(frozen=True, kw_only=True)
class LocalSgda(_LocalSteps[LocalSgdaState]):
    """`z⁺ = Π(z − α G(z; ξ))` on each worker, and an exact average every τ steps."""

    def init(self, z: Tensor, step: int, oracle: Oracle) -> LocalSgdaState:
        return LocalSgdaState(z)

    def step(self, state: LocalSgdaState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        self.apply_update(state.z, step, oracle, gossip, (self.get_update_scale(step), state.z))

    def get_step_variant(self, step: int, oracle: Oracle) -> int | None:
        return None if self.decay else 0


@dataclass(frozen=True, kw_only=True)
class LocalSgdaPlus(_LocalSteps[LocalSgdaPlusState]):
    """As Local SGDA, with `∇ᵧf` evaluated at a snapshot x̃ of the averaged x."""

    snapshot_every: int

    def init(self, z: Tensor, step: int, oracle: Oracle) -> LocalSgdaPlusState:
        return LocalSgdaPlusState(z, z.clone())

    def step(self, state: LocalSgdaPlusState, step: int, oracle: Oracle, gossip: Gossip) -> None:
        z, z_tilde, scale = state.z, state.z_tilde, self.get_update_scale(step)
        z_tilde[:, oracle.x_size :] = z[:, oracle.x_size :]
        self.apply_update(z, step, oracle, gossip, (scale * ONLY_X, z), (scale * ONLY_Y, z_tilde))
        if self._is_snapshot_step(step):
            z_tilde.copy_(z)

    def get_step_variant(self, step: int, oracle: Oracle) -> bool | None:
        return None if self.decay else self._is_snapshot_step(step)

    def _is_snapshot_step(self, step: int) -> bool:
        return (step + 1) % self.snapshot_every == 0

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        return super().defaults(advice) | {"snapshot_every": advice.local_steps}

    def check(self, advice: Advice) -> None:
        super().check(advice)
        check_hyperparameter(
            "snapshot-every",
            self.snapshot_every,
            self.snapshot_every > 0 and self.snapshot_every % advice.local_steps == 0,
            f"a positive multiple of local-steps ({advice.local_steps})",
        )
