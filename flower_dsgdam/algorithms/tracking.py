"""The state of gradient-tracking methods, and the two updates of `z` that they share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import Oracle, Pair
from flower_dsgdam.algorithms.state import stored_as


@dataclass
class TrackingState:
    """Iterate `z`, gradient estimate `u`, and tracker `p`. Over workers, `Σ p = Σ u`."""

    communicated: Tensor = stored_as("shared")
    """The vectors of one neighbor exchange: `z`, then the proximal center `ẑ` if any, then `p`."""
    mixing_delta: Tensor = stored_as("pull")
    """`(W − I) communicated`. Initially zero, because all workers start at the same point."""
    u: Tensor = stored_as("u")

    def __post_init__(self) -> None:
        self.vectors, self.mixing_deltas = self.communicated.unbind(), self.mixing_delta.unbind()
        self.z, self.p = self.vectors[0], self.vectors[-1]

    @classmethod
    def create(cls, *points: Tensor, u: Tensor) -> "TrackingState":
        communicated = torch.stack([*points, u])
        return cls(communicated, torch.zeros_like(communicated), u)

    def apply_mixed_update(self, oracle: Oracle, step_size: Pair, eta: float = 1.0) -> None:
        """`z⁺ = z + η (Π(W z − β p) − z)`, with `step_size = ηβ`. Overwrites the delta of `z`."""
        target = self.mixing_deltas[0].addcmul_(self.p, oracle.rate(step_size), value=-1 / eta)
        self.z.lerp_(oracle.project(target.add_(self.z)), eta)

    def apply_local_update(self, oracle: Oracle, step_size: Pair) -> Tensor:
        """`z⁺ = z − α p`, for methods that mix afterwards."""
        return self.z.addcmul_(self.p, oracle.rate(step_size), value=-1)
