"""The collectives of one generation of workers, and the backend that creates such groups."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from flower_dsgdam.distributed.gossip import Work

if TYPE_CHECKING:  # It imports SciPy, which loading data must not.
    from flower_dsgdam.topology import Topology


class MembershipChangedError(Exception):
    """The generation has ended: a worker or an edge failed or joined."""


class NonFiniteError(Exception):
    """This process holds a NaN or an infinity, which it must not send."""


class ReduceOp(Enum):
    SUM = "sum"
    MAX = "max"


Reductions = Mapping[str, tuple[Tensor, ReduceOp]]


class EncodedValues(Protocol):
    """What a neighbor exchange sends in place of its values."""

    @property
    def data(self) -> Tensor:
        """Bytes, with the leading dimensions of the values."""

    def is_finite(self, data: Tensor) -> bool:
        """Whether `data`, local or received, encodes only finite numbers."""

    def decode(self, neighbor: str, data: Tensor) -> Tensor:
        """The values of a remote worker, from the `data` that it sent."""


class WorkerGroup(ABC):
    """A fixed set of workers and edges, as seen by a process that holds `local_workers`.

    Every process calls the same collectives in the same order, and gets bitwise identical results.
    Any call may raise `MembershipChangedError`. A result may be its argument, so it is read-only.
    """

    supports_capture: ClassVar[bool] = False
    """Whether its exchanges and sums are device kernels only, which a CUDA graph can record."""

    def __init__(self, topology: "Topology", local_workers: tuple[str, ...], rank: int) -> None:
        self.topology, self.local_workers = topology, local_workers
        self.rank = rank
        """Identifies this process within the generation."""
        self.requested_sync_step: int | None = None
        """The step at which some process has requested a sync point."""

    @property
    def worker_count(self) -> int:
        """Of all processes."""
        return len(self.topology.names)

    @property
    def is_local(self) -> bool:
        """Whether this process holds every worker."""
        return len(self.local_workers) == self.worker_count

    @abstractmethod
    def neighbor_exchange(
        self, values: Tensor, out: Tensor, encoded: EncodedValues | None = None
    ) -> Work:
        """Start computing `out = (W − I) values`. Remote neighbors get `encoded`, if given."""

    @abstractmethod
    def all_reduce_coalesced(self, reductions: Reductions) -> dict[str, Tensor]:
        """Reduce several tensors in one round trip. Raises `NonFiniteError` on NaN or infinity."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        """The `tensor` of rank `src`. The other ranks pass one of the same shape and dtype."""

    @abstractmethod
    def all_gather_object(self, value: Any) -> dict[int, Any]:
        """The JSON `value` of each process, in rank order. Remote values are not validated."""

    def all_reduce(self, tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> Tensor:
        return self.all_reduce_coalesced({"tensor": (tensor, op)})["tensor"]

    def barrier(self) -> None:
        self.all_reduce_coalesced({})

    def sum_workers(self, values: Tensor) -> Tensor:
        """The sum of `[..., local workers, dimension]` over all workers, as one row."""
        return self.all_reduce(values.sum(-2, keepdim=True))

    def count_all_reduce_bytes(self, tensor_bytes: int) -> int:
        """This process's part of the traffic: up and down each edge of a spanning tree."""
        holds_root = self.topology.names[0] in self.local_workers
        return 2 * (self.worker_count - 1) * tensor_bytes if holds_root else 0

    def check_membership(self, step: int) -> None:  # noqa: B027
        """Raise `MembershipChangedError` if the generation has ended before `step`."""

    def request_sync(self, step: int, steps_per_exchange: int) -> None:
        """Request a sync point at the first step by which the request reaches every process."""
        if self.requested_sync_step is None:
            self.requested_sync_step = step + self._get_propagation_hops() * steps_per_exchange

    def clear_sync_request(self, step: int) -> None:
        """Drop a request that the sync point at `step` has served."""
        if self.requested_sync_step is not None and self.requested_sync_step <= step:
            self.requested_sync_step = None

    def _get_propagation_hops(self) -> int:
        return 0


class Backend(Protocol):
    """Creates a `WorkerGroup` for each generation."""

    topology: "Topology"
    """The configured graph, failed workers included."""
    local_workers: tuple[str, ...]

    def join_group(self, step: int) -> WorkerGroup:
        """Wait for the group of the current generation."""

    def start_new_generation(self) -> None:
        """End the current generation on every process."""

    def any_peer_finished(self) -> bool:
        """Whether another process has exited with the run's final result."""


def round_mixing_weight(weight: np.ndarray | float, like: Tensor) -> np.ndarray:
    """Round weights so that they add exactly in the dtype of `like`, or the tracking sum drifts."""
    grid = 2.0 ** (23 if like.element_size() == 4 else 52)
    return np.asarray(np.round(np.asarray(weight) * grid) / grid)
