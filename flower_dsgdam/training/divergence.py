"""Detects divergence from the norms at a sync point, and decides between rollback and failure."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from flower_dsgdam.errors import RunError

CHECK_INTERVAL = 100
"""Steps between divergence checks. It is a constant, so that no option changes the result."""
DIVERGENCE_RATIO = 10.0
"""The multiple of its baseline above which the gradient norm or consensus error is diverging."""
RELAXED_DIVERGENCE_RATIO = 100.0
"""The same where gradients vary more (multilayer models), or a false positive would end the run."""
STABLE_RATIO = 2.0
MAX_ROLLBACKS = 20


class DivergenceError(Exception):
    """The norms are finite, but keep growing."""


class FatalDivergenceError(RunError):
    """The run diverged, and cannot be rolled back with a smaller step size."""


@dataclass(frozen=True)
class DivergenceState:
    baseline_gradient_norm: float = 0.0
    """The largest norm of a batch's gradient field at the start of a generation."""
    last_growth_ratio: float | None = None
    """The growth at the previous check, if it was above the divergence ratio."""
    rollback_step: int = 0
    rollback_count: int = 0


class Norms(NamedTuple):
    gradient_norm: float
    consensus_error: float
    """The root mean square distance of the workers' parameters from their mean."""


class Stability(Enum):
    STABLE = auto()
    """The model becomes the rollback point."""
    UNDECIDED = auto()
    DIVERGED = auto()


def check_divergence(
    state: DivergenceState,
    norms: Norms,
    step: int,
    *,
    rollback_model_norm: float,
    relaxed: bool,
    is_last_step: bool,
) -> tuple[Stability, DivergenceState]:
    baseline = state.baseline_gradient_norm
    growth = max(
        norms.gradient_norm / (baseline or math.inf),
        norms.consensus_error / (1 + rollback_model_norm + baseline),
    )
    limit = RELAXED_DIVERGENCE_RATIO if relaxed else DIVERGENCE_RATIO
    sustained = state.last_growth_ratio is not None and growth > state.last_growth_ratio / 2
    if growth > limit**2 or (growth > limit and (sustained or is_last_step)):
        return Stability.DIVERGED, state
    state = replace(state, last_growth_ratio=growth if growth > limit else None)
    if growth < (DIVERGENCE_RATIO if relaxed else STABLE_RATIO):
        return Stability.STABLE, replace(state, rollback_step=step)
    return Stability.UNDECIDED, state


def roll_back(state: DivergenceState, step: int, has_explicit_step_size: bool) -> DivergenceState:
    """The state after one more halving of the step size. Raises if none is allowed."""
    if has_explicit_step_size:
        raise FatalDivergenceError(
            f"The run diverged by step {step}; set a smaller step-size, or set neither step-size "
            "nor preset to use an estimated one."
        )
    if state.rollback_count == MAX_ROLLBACKS:
        raise FatalDivergenceError(
            f"The run diverged by step {step}, after {MAX_ROLLBACKS} halvings of the step size; "
            "check that the loss has a saddle point."
        )
    return replace(state, rollback_count=state.rollback_count + 1, last_growth_ratio=None)
