"""The rows on which one process computes its contribution to a global metric."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_dsgdam.data.dataset import Batch, EncodedDataset
from flower_dsgdam.distributed.group import WorkerGroup


@dataclass(frozen=True)
class EvaluationShard:
    """This process's subset of a dataset that all processes evaluate collectively."""

    dataset: EncodedDataset
    indices: Tensor
    microbatch_size: int
    group: WorkerGroup

    def iter_batches(self) -> Iterator[Batch]:
        for start in range(0, len(self.indices), self.microbatch_size):
            yield self.dataset.get_batch(self.indices[start : start + self.microbatch_size])

    def all_reduce_sum(self, values: Tensor | NDArray[Any]) -> NDArray[np.float64]:
        """The elementwise sum over all processes."""
        return self.group.all_reduce(torch.as_tensor(values).detach().double().cpu()).numpy()
