"""Counter-based sampling of each worker's batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchKey
from flower_dsgdam.seeding import derive_seed, generate_random_bits

INDICES_PER_BLOCK = 1 << 16
"""The indices of small batches are generated for many steps at once."""


class BatchIndices(NamedTuple):
    """Row indices of shape `[local workers, rows]`."""

    indices: Tensor
    augmentation_seeds: Tensor | None
    """One seed for each row, or None for a full batch."""
    valid_mask: Tensor | None
    """False where a short shard is padded to the length of the longest."""


class Sampler:
    """Samples rows with replacement, independently of which other workers the process holds."""

    def __init__(
        self,
        row_ranges: Sequence[range],
        worker_indices: Sequence[int],
        seed: int,
        device: torch.device,
    ) -> None:
        self.lengths = [len(row_range) for row_range in row_ranges]
        self.worker_indices = worker_indices
        self.seed = seed
        self._starts = torch.tensor([[row_range.start] for row_range in row_ranges], device=device)
        self._lengths = torch.tensor(self.lengths, device=device).unsqueeze(1)
        counters = torch.tensor(worker_indices, device=device).unsqueeze(1)
        self._keys = generate_random_bits(torch.tensor(derive_seed(seed), device=device), counters)
        self._blocks: dict[tuple[int, int], tuple[int, BatchIndices]] = {}

    def get_batch_sizes(self, batch: BatchKey) -> list[int]:
        """Each worker's row count in `batch`."""
        return self.lengths if batch.size == "full" else [batch.size] * len(self.lengths)

    def iter_microbatches(self, batch: BatchKey, microbatch_size: int) -> Iterator[BatchIndices]:
        """Split `batch` into at most `microbatch_size` rows for each worker at a time."""
        if batch.size == "full":
            for start in range(0, max(self.lengths), microbatch_size):
                stop = min(start + microbatch_size, max(self.lengths))
                offsets = torch.arange(start, stop, device=self._starts.device)
                yield BatchIndices(
                    self._starts + offsets % self._lengths, None, offsets < self._lengths
                )
            return
        first_step, (indices, seeds, _) = self.get_index_block(batch.step, batch.size, batch.stream)
        assert seeds is not None
        for start in range(0, batch.size, microbatch_size):
            selection = (
                batch.step - first_step,
                slice(None),
                slice(start, start + microbatch_size),
            )
            yield BatchIndices(indices[selection], seeds[selection], None)

    def get_index_block(self, step: int, batch_size: int, stream: int) -> tuple[int, BatchIndices]:
        """A first step, and the batches of consecutive steps from it on, which include `step`."""
        block = self._blocks.get((batch_size, stream))
        if block and 0 <= step - block[0] < len(block[1].indices):
            return block
        # Odd streams are sampled at only a few steps, so a multi-step block would be wasted.
        indices_per_step = batch_size * len(self.lengths)
        step_count = max(1, INDICES_PER_BLOCK // indices_per_step) if stream % 2 == 0 else 1
        steps = torch.arange(step, step + step_count, device=self._keys.device)
        keys = generate_random_bits(self._keys, (stream << 48) + steps.view(-1, 1, 1))
        bits = generate_random_bits(keys, torch.arange(batch_size, device=keys.device))
        indices = (bits >> 31).mul_(self._lengths).bitwise_right_shift_(31).add_(self._starts)
        block = self._blocks[batch_size, stream] = step, BatchIndices(indices, bits, None)
        return block
