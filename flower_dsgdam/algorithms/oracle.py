"""The interface through which a method accesses the problem and the data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

BatchSize = int | Literal["full"]


@dataclass(frozen=True, slots=True)
class Pair:
    """A hyperparameter with one value for x and one for y."""

    x: float
    y: float

    def __mul__(self, other: "Pair | float") -> "Pair":
        if isinstance(other, Pair):
            return Pair(self.x * other.x, self.y * other.y)
        return Pair(self.x * other, self.y * other)

    __rmul__ = __mul__

    def __truediv__(self, other: float) -> "Pair":
        return Pair(self.x / other, self.y / other)

    def __sub__(self, other: float) -> "Pair":
        return Pair(self.x - other, self.y - other)

    def __neg__(self) -> "Pair":
        return Pair(-self.x, -self.y)

    @property
    def min(self) -> float:
        return min(self.x, self.y)

    @property
    def max(self) -> float:
        return max(self.x, self.y)


UNIT_WEIGHT = Pair(1.0, 1.0)
ONLY_X = Pair(1.0, 0.0)
ONLY_Y = Pair(0.0, 1.0)

WeightedPoint = tuple[Pair, Tensor]
"""A weight, and the point at which to evaluate the gradient field."""


class BatchKey(NamedTuple):
    """Identifies a batch on every worker: its rows, dropout masks and augmentation."""

    step: int
    size: BatchSize
    stream: int


class Oracle(ABC):
    """The gradient field `G = (∇ₓf, −∇ᵧf)` of the local workers.

    A point `z = (x, y)` is a tensor of shape `[local workers, dimension]`.
    """

    batch_size: BatchSize
    x_size: int
    """The number of leading columns of a point that are x. The remaining columns are y."""
    scratch: tuple[Tensor, Tensor]
    """Two preallocated tensors with the shape of a point, for a step's temporaries."""

    def draw(self, step: int, size: BatchSize | None = None, stream: int = 0) -> BatchKey:
        """The key of the batch at `step`. Each `stream` is sampled independently."""
        return BatchKey(step, size or self.batch_size, stream)

    @abstractmethod
    def add_fields(self, total: Tensor, batch: BatchKey, *terms: WeightedPoint) -> Tensor:
        """Add `weight · G(point; batch)` to `total` for each term, and count the gradients.

        The first term's point must be the current iterate: only it updates BatchNorm's buffers.
        """

    @abstractmethod
    def project(self, z: Tensor) -> Tensor:
        """Project `z` onto the feasible set, in place."""

    @abstractmethod
    def rate(self, pair: Pair) -> Tensor:
        """A tensor that scales the x columns of a point by `pair.x` and the y ones by `pair.y`."""

    @abstractmethod
    def coin(self, step: int) -> float:
        """A random number in [0, 1) that is the same on every worker."""
