"""What all oracles share: the workers' rows and weights, their buffers, and the gradient count."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchKey, BatchSize, Oracle, Pair, WeightedPoint
from flower_dsgdam.data.dataset import EncodedDataset
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.oracles.kernel_launcher import KernelLauncher
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.oracles.sampler import Sampler
from flower_dsgdam.problems.problem import MAX_MICROBATCH_ELEMENTS
from flower_dsgdam.seeding import derive_seed

MIN_MULTITHREADED_COST = 1 << 20
"""Of a step, as rows times parameters."""


@dataclass(frozen=True)
class LocalShards:
    """The training rows of the live workers in this process."""

    dataset: EncodedDataset
    sampler: Sampler
    weights: list[float]
    """`K nₖ / Σn` multiplies worker k's field, so that unequal shards solve the pooled problem."""
    batch_size: BatchSize


@dataclass(frozen=True)
class OracleInputs:
    module: MinimaxModule
    shards: LocalShards
    buffers: Tensor
    """A row of flat buffers for each worker. The oracle updates it in place."""
    counters: Counters
    autocast_dtype: torch.dtype | None = None


class StochasticOracle(Oracle):
    """The gradient field of a minimax module on batches of rows."""

    closed_form = False
    """Whether it needs no autograd."""

    def __init__(self, inputs: OracleInputs) -> None:
        module, shards = inputs.module, inputs.shards
        self.module, self.dataset, self.sampler = module, shards.dataset, shards.sampler
        self.batch_size, self.x_size = shards.batch_size, module.x_size
        self.buffers, self.counters = inputs.buffers, inputs.counters
        self.weights = module.trainable_parameters[0].new_tensor(shards.weights).unsqueeze(1)
        self.scratch = (self.allocate_parameters(), self.allocate_parameters())
        row_elements = math.prod(module.problem.population.shape)
        self.microbatch_size = max(1, MAX_MICROBATCH_ELEMENTS // row_elements)
        self._training, self._launcher = True, KernelLauncher()
        # A bound method's reference cycle would keep this oracle alive in the next generation.
        self._load_rate = lru_cache(16)(partial(_expand_pair, self.scratch[0][0], self.x_size))

    def allocate_parameters(self) -> Tensor:
        return self.weights.new_zeros(len(self.weights), sum(self.module.parameter_sizes))

    def state_dict(self) -> dict[str, Tensor]:
        return {"buffers": self.buffers}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        self.buffers.copy_(state_dict["buffers"])

    @contextmanager
    def measurement_mode(self, enabled: bool = True) -> Iterator[None]:
        """In this mode, gradients are not counted, update no buffers, and skip autocast."""
        previous, self._training = self._training, self._training and not enabled
        try:
            yield
        finally:
            self._training = previous

    @contextmanager
    def use_launcher(self, launcher: KernelLauncher) -> Iterator[None]:
        previous, self._launcher = self._launcher, launcher
        try:
            yield
        finally:
            self._launcher = previous

    @contextmanager
    def step_context(self) -> Iterator[None]:
        """Configure torch for a run of steps. On a GPU, they have finished when this exits."""
        module, thread_count = self.module, torch.get_num_threads()
        cost = sum(self.sampler.get_batch_sizes(self.draw(0))) * sum(module.parameter_sizes)
        # Waking other threads costs a small step more than they save, and far more on a busy CPU.
        is_small = cost < MIN_MULTITHREADED_COST and not module.has_convolutions
        torch.set_num_threads(1 if is_small else thread_count)
        try:
            with torch.inference_mode(self.closed_form):
                yield
        finally:
            torch.set_num_threads(thread_count)
        if module.device.type == "cuda":
            torch.cuda.current_stream(module.device).synchronize()

    def add_fields(self, total: Tensor, batch: BatchKey, *terms: WeightedPoint) -> Tensor:
        if self._training:
            lengths = self.sampler.lengths
            row_count = sum(lengths) if batch.size == "full" else batch.size * len(lengths)
            self.counters.gradient_count += row_count * len(terms)
        self._add_fields(total, batch, terms)
        return total

    @abstractmethod
    def _add_fields(
        self, total: Tensor, batch: BatchKey, terms: tuple[WeightedPoint, ...]
    ) -> None: ...

    def compute_curvature_moments(self) -> tuple[float, float] | None:
        """`Σℓ²` and `Σℓ`, with ℓ the norm of each row's Hessian, if that is known."""
        return None

    def project(self, z: Tensor) -> Tensor:
        return self.module.project(z)

    def rate(self, pair: Pair) -> Tensor:
        return self._launcher.load_rate(pair, self._load_rate)

    def coin(self, step: int) -> float:
        return derive_seed(self.sampler.seed, step) / 2**63


def _expand_pair(point: Tensor, x_size: int, x: float, y: float) -> Tensor:
    rate = point.new_full(() if x == y else point.shape, x)
    if x != y:
        rate[x_size:].fill_(y)
    return rate
