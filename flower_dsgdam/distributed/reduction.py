"""Collectives for backends whose only primitive is the exact reduction of a payload."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_dsgdam.distributed.group import NonFiniteError, ReduceOp, Reductions, WorkerGroup


@dataclass(frozen=True)
class ReductionPayload:
    """One process's contribution to a reduction, or the result.

    Every process passes the same keys, shapes and dtypes in `sums` and `maxima`.
    """

    sums: dict[str, NDArray[Any]] = field(default_factory=dict)
    maxima: dict[str, NDArray[Any]] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    """JSON values by the sender's rank, which are gathered unchanged."""

    def merge(self, other: "ReductionPayload") -> "ReductionPayload":
        return ReductionPayload(
            {key: np.asarray(array + other.sums[key]) for key, array in self.sums.items()},
            {
                key: np.asarray(np.maximum(array, other.maxima[key]))
                for key, array in self.maxima.items()
            },
            dict(sorted((self.objects | other.objects).items())),
        )

    def is_finite(self) -> bool:
        arrays = (*self.sums.values(), *self.maxima.values())
        return all(np.isfinite(array).all() for array in arrays)


class PayloadGroup(WorkerGroup):
    """Implements every collective as one `_reduce_payload`, through host memory."""

    @abstractmethod
    def _reduce_payload(self, payload: ReductionPayload) -> ReductionPayload:
        """The payloads of all processes, merged in a fixed order."""

    def all_reduce_coalesced(self, reductions: Reductions) -> dict[str, Tensor]:
        payload = ReductionPayload()
        for key, (tensor, op) in reductions.items():
            arrays = payload.sums if op is ReduceOp.SUM else payload.maxima
            arrays[key] = tensor.cpu().numpy()
        if not payload.is_finite() or not (total := self._reduce_payload(payload)).is_finite():
            raise NonFiniteError
        results = total.sums | total.maxima
        return {
            key: torch.from_numpy(results[key]).to(tensor.device)
            for key, (tensor, _) in reductions.items()
        }

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        return self.all_reduce(tensor if self.rank == src else torch.zeros_like(tensor))

    def all_gather_object(self, value: Any) -> dict[int, Any]:
        objects = self._reduce_payload(ReductionPayload(objects={str(self.rank): value})).objects
        return {int(rank): objects[rank] for rank in sorted(objects, key=int)}
