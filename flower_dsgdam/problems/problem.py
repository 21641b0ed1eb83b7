"""The base class of built-in and user-defined minimax problems."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from flower_dsgdam.algorithms.oracle import Pair
from flower_dsgdam.data import Data
from flower_dsgdam.data.dataset import Batch, TargetType
from flower_dsgdam.errors import InputError
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.seeding import fork_rng

MAX_MICROBATCH_ELEMENTS = 1 << 19
"""The maximum number of input elements in one forward pass over a large set of rows."""


@dataclass(frozen=True)
class DatasetStatistics:
    """Statistics of the training rows of all active workers."""

    shape: tuple[int, ...]
    """The shape of one input row."""
    rows: int
    shares: Tensor | None
    """The class proportions, or None if the labels are not classes."""
    label_moments: tuple[float, float] = (0.0, 1.0)
    """The mean and standard deviation of numeric labels, if the problem computes them."""


class Problem(ABC):
    """The problem `min over x, max over y, of the mean loss`. Define `variables` and `loss`."""

    target: ClassVar[TargetType] = "either"
    """The required type of the labels in a data file."""
    metric_specs: ClassVar[Sequence[MetricSpec]] = ()
    """The direction and the scale of the problem's metrics, most important first."""
    augment: Literal["on", "off"] = "on"
    """Whether training images from files are mirrored and shifted at random."""
    population: DatasetStatistics
    """Set before `variables` is called, and again whenever the set of active workers changes."""

    @abstractmethod
    def variables(self) -> tuple[nn.Module, Tensor | nn.Module]:
        """The initial x and y. Training uses copies, in which frozen parameters stay frozen."""

    @abstractmethod
    def loss(self, x: Any, y: Any, batch: Batch) -> Tensor:
        """The mean loss on a batch, as a scalar."""

    def project(self, y: Tensor) -> Tensor:
        """Project `y` onto the feasible set. For a module, `y` is its flattened parameters."""
        return y

    def metrics(self, x: Any, y: Any, batch: Batch) -> Mapping[str, float | Tensor]:
        """Means over a batch of test rows. They are averaged over all workers' test rows."""
        with torch.enable_grad():  # A loss may include a gradient penalty.
            return {"test_loss": self.loss(x, y, batch).detach()}

    def data(self, worker: int, workers: int) -> Data | None:
        """The rows of `worker`, for a problem that provides data in place of the `data` option."""
        return None

    # The built-in problems override the methods below. User-defined problems rarely need to.

    def extend_statistics(
        self, statistics: DatasetStatistics, train: EvaluationShard
    ) -> DatasetStatistics:
        """Compute the value of `population`. This is a collective operation."""
        return statistics

    def get_model(self, x: nn.Module) -> nn.Module:
        """The submodule of x that is saved as the model."""
        return x

    def get_default_step_size(self, batch_size: int) -> Pair:
        """The default step size if x or y has several layers."""
        return Pair(0.05, 0.05)

    def get_dual_step_size(self) -> float | None:
        """The default step size of y, if it is independent of x's and of the smoothness."""
        return None

    def project_batched(self, ys: Tensor, shape: torch.Size) -> Tensor:
        """Apply `project` to each row of `ys`, the flattened y of one worker."""
        projected = [self.project(y.view(shape)) for y in ys]
        if not isinstance(projected[0], Tensor) or projected[0].numel() != ys.shape[1]:
            raise InputError(
                f"project() must return a tensor of shape {tuple(ys[0].view(shape).shape)}, "
                f"like y, got {format_type_or_shape(projected[0])}."
            )
        return torch.stack([y.reshape(-1) for y in projected])

    def evaluate(self, x: Any, y: Any, test: EvaluationShard) -> dict[str, float]:
        """The metrics over the test rows of all workers. This is a collective operation."""
        sums: dict[str, NDArray[np.float64]] = {}
        for batch_index, batch in enumerate(test.iter_batches()):
            with fork_rng(batch_index, batch[0].device):
                means = self.metrics(x, y, batch)
            for name, mean in _convert_to_floats(means).items():
                # A reduction accepts only finite values, so non-finite means are counted instead.
                row_terms = [mean, 1, 0] if math.isfinite(mean) else [0, 1, 1]
                sums[name] = sums.get(name, 0) + np.array(row_terms, np.float64) * len(batch[0])
        # A process with no test rows has no metric names of its own.
        names = sorted(set().union(*test.group.all_gather_object(list(sums)).values()))
        totals = test.all_reduce_sum(np.array([sums.get(name, (0, 0, 0)) for name in names]))
        return {
            name: math.nan if non_finite_count else float(total / row_count)
            for name, (total, row_count, non_finite_count) in zip(names, totals, strict=True)
        }

    def compute_threshold(self, x: Any, train: EvaluationShard) -> float | None:
        """The decision threshold for the positive class, if the model outputs scores."""
        return None


def _convert_to_floats(means: Mapping[str, float | Tensor]) -> dict[str, float]:
    if not hasattr(means, "items"):
        raise InputError(f"metrics() must return a dict, got {type(means).__name__}.")
    floats = {}
    for name, mean in means.items():
        try:
            floats[name] = float(mean)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"metrics() must return a scalar for '{name}', got {format_type_or_shape(mean)}; "
                "return the mean over the batch."
            ) from error
    return floats


def format_type_or_shape(value: object) -> str:
    """Describe an invalid return value of a `Problem` method, for an error message."""
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
