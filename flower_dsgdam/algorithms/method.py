"""The base class of all methods, and the inputs to their default hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchSize, Oracle, Pair
from flower_dsgdam.algorithms.state import State
from flower_dsgdam.distributed.gossip import Gossip
from flower_dsgdam.errors import InputError
from flower_dsgdam.topology import Topology

PAPER_STEP_SIZE = 0.01
PAPER_KAPPA = 1.5


@dataclass(frozen=True)
class Smoothness:
    """Estimates of the gradient's Lipschitz constant, identical on all workers."""

    pooled: float
    """Of the objective on the rows of all workers."""
    local: float
    """The maximum over workers of a local objective's constant times its weight."""
    batch: float
    """The additional term due to minibatch sampling."""


@dataclass(frozen=True)
class Advice:
    """Properties of the run, identical on all workers, from which a method derives its defaults."""

    topology: Topology
    batch_rows: int
    local_steps: int
    smoothness: Smoothness | None = None
    """None for a multilayer model, whose initial curvature does not predict the later one."""
    default_step_size: Pair = Pair(0.05, 0.05)
    """Used if `smoothness` is None."""
    dual_step_size: float | None = None
    """The step size of y, if the problem specifies one."""

    def step_size(self, stiffness: float = 3.0) -> Pair:
        """A step size for a method that is stable below `1 / (stiffness · local smoothness)`."""
        if self.smoothness is None:
            return Pair(self.default_step_size.x, self.dual_step_size or self.default_step_size.y)
        local_bound = max(3.0, stiffness, self.local_steps) * self.smoothness.local
        step_size = 1 / (max(10 * self.smoothness.pooled, local_bound) + self.smoothness.batch)
        return Pair(step_size, self.dual_step_size or step_size)

    def tracking_stiffness(self, eta: float = 1.0) -> float:
        """The stiffness of `z⁺ = z + η (W z − z) − α p`, `p⁺ = W p + u⁺ − u`, with a 4/3 margin.

        The mode of W's smallest eigenvalue λ is stable while `2 α L < (1 + λ)(2 − η (1 − λ))`.
        """
        lambda_min = self.topology.min_eigenvalue
        return 8 / 3 / ((1 + lambda_min) * (2 - eta * (1 - lambda_min)))

    @property
    def storm_weight(self) -> float:
        """STORM's weight. The discontinuous gradient of a ReLU network needs a faster decay."""
        return 0.5 if self.smoothness is None else 0.1

    @property
    def large_batch_size(self) -> BatchSize:
        """The batch size of a restart. A full batch is too expensive for a multilayer model."""
        return 4 * self.batch_rows if self.smoothness is None else "full"


StateT = TypeVar("StateT", bound=State)


@dataclass(frozen=True, kw_only=True)
class Method(ABC, Generic[StateT]):
    """An update rule on stacked state. Its fields are its hyperparameters.

    A method is independent of the runtime. After a membership change or a rollback, the trainer
    calls `init` again.
    """

    step_size: Pair

    uses_global_average: ClassVar[bool] = False
    """Whether the method calls `Gossip.average` instead of mixing with neighbors."""
    max_workers: ClassVar[int | None] = None
    default_local_steps: ClassVar[int] = 1
    step_aliases: ClassVar[tuple[str, ...]] = ()
    """Alternative hyperparameters that set the step size; see `resolve_aliases`."""

    @abstractmethod
    def init(self, z: Tensor, step: int, oracle: Oracle) -> StateT:
        """Create the state at `step`. All rows of `z` are equal."""

    @abstractmethod
    def step(self, state: StateT, step: int, oracle: Oracle, gossip: Gossip) -> None:
        """Advance `state`, in place, from `step` to the next."""

    def get_step_variant(self, step: int, oracle: Oracle) -> Hashable | None:
        """A key that is equal for steps that differ only in their batches, or None if none do.

        On a GPU, the steps of one variant replay one CUDA graph. Subclasses do not inherit this.
        """
        return None

    @classmethod
    def defaults(cls, advice: Advice) -> dict[str, Any]:
        """The default hyperparameters."""
        return {"step_size": advice.step_size()}

    @classmethod
    def paper(cls, advice: Advice) -> dict[str, Any]:
        """The overrides of `--preset paper`: by default, the paper's step sizes for baselines."""
        return {"step_size": Pair(PAPER_STEP_SIZE / PAPER_KAPPA**3, PAPER_STEP_SIZE / PAPER_KAPPA)}

    @classmethod
    def resolve_aliases(cls, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        """Convert `step_aliases` to fields. A pair has the keys `name_x` and `name_y` here."""
        return hyperparameters

    def check(self, advice: Advice) -> None:
        """Raise `InputError` if a hyperparameter is out of range."""
        step_size = self.step_size
        is_valid = step_size.min >= 0 and step_size.max > 0
        check_hyperparameter("step-size", step_size, is_valid, "> 0 (or 0 for only one of x and y)")


def check_hyperparameter(name: str, value: float | Pair, is_valid: bool, requirement: str) -> None:
    """Raise `InputError` unless `is_valid`: `eta must be in (0, 1], got 2.0.`"""
    if not is_valid:
        raise InputError(f"{name} must be {requirement}, got {_format_value(value)}.")


def _format_value(value: float | Pair) -> str:
    if not isinstance(value, Pair):
        return str(value)
    return str(value.x) if value.x == value.y else f"{value.x} for x and {value.y} for y"
