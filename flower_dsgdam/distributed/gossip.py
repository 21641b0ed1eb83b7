"""The interface through which a method communicates with the other workers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Work(Protocol):
    """A neighbor exchange in progress."""

    def wait(self) -> Tensor:
        """The mixing delta `Σⱼ wₖⱼ (vⱼ − vₖ)`, with `vₖ` as it was sent. `v + delta` is `W v`."""


class CompletedWork:
    def __init__(self, mixing_delta: Tensor) -> None:
        self._mixing_delta = mixing_delta

    def wait(self) -> Tensor:
        return self._mixing_delta


class Gossip(ABC):
    """Mixes contiguous tensors of shape `[..., local workers, dimension]`."""

    @abstractmethod
    def start(self, values: Tensor, out: Tensor) -> Work:
        """Send `values` without blocking. They may then be modified; `out` receives the result."""

    @abstractmethod
    def average(self, values: Tensor) -> None:
        """Replace every worker's row by the exact mean over all workers."""

    def mix(self, values: Tensor, scratch: Tensor) -> Tensor:
        """Replace `values` by `W values`."""
        return values.add_(self.start(values, scratch).wait())

    # The executor calls the rest. Only a stateful gossip overrides them.

    def begin_step(self) -> None:  # noqa: B027
        """Called before each step of the method."""

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Take ownership of the tensors of an earlier `state_dict`."""


class IdentityGossip(Gossip):
    """The gossip of a local step, in which `W` is the identity."""

    def start(self, values: Tensor, out: Tensor) -> Work:
        return CompletedWork(out.zero_())

    def average(self, values: Tensor) -> None:
        """Leave every row unchanged."""
