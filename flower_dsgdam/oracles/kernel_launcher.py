"""How an oracle launches its kernels. CUDA graph capture substitutes another `KernelLauncher`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchKey, Pair
from flower_dsgdam.seeding import fork_rng

LoadBatch = Callable[[BatchKey], tuple[Tensor, ...]]
GetSeed = Callable[[int], int]
"""From a step to the seed of one forward pass."""


class KernelLauncher:
    """Eager execution. Every input that depends on the step must pass through these methods."""

    uses_static_buffers = False

    def load_batch(self, batch: BatchKey, load: LoadBatch) -> tuple[Tensor, ...]:
        """`load(batch)`, whose shapes must not depend on the step. Static buffers are read-only."""
        return load(batch)

    def load_rate(self, pair: Pair, load: Callable[[float, float], Tensor]) -> Tensor:
        return load(pair.x, pair.y)

    def fork_rng(
        self, step: int, get_seed: GetSeed, device: torch.device
    ) -> AbstractContextManager[None]:
        return fork_rng(get_seed(step), device)

    def run_independent(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Run tasks of which none writes memory that another one uses."""
        for task in tasks:
            task()
