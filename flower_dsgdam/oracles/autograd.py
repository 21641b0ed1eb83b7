"""The oracle for any loss: one autograd call for each worker, point and microbatch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchKey, Pair, WeightedPoint
from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.errors import InputError
from flower_dsgdam.oracles.base import OracleInputs, StochasticOracle
from flower_dsgdam.seeding import derive_seed

Gradients = tuple[Tensor | None, ...]
"""Of each trainable parameter. None for one that the loss does not use."""
GetRows = Callable[[int, slice], Batch]
"""From a local worker's index and a microbatch to new tensors with its rows."""


class LoopedOracle(StochasticOracle):
    """Binds the one module to each worker's parameters in turn, and adds its gradient in place."""

    def __init__(self, inputs: OracleInputs) -> None:
        super().__init__(inputs)
        self._worker_weights, self._autocast_dtype = inputs.shards.weights, inputs.autocast_dtype

    def _add_fields(self, total: Tensor, batch: BatchKey, terms: tuple[WeightedPoint, ...]) -> None:
        get_rows = self._open_batch(batch)
        self._launcher.run_independent(
            partial(
                self._add_worker_fields, total[worker], worker, row_count, batch, terms, get_rows
            )
            for worker, row_count in enumerate(self.sampler.get_batch_sizes(batch))
        )

    def _add_worker_fields(
        self,
        total: Tensor,
        worker: int,
        row_count: int,
        batch: BatchKey,
        terms: tuple[WeightedPoint, ...],
        get_rows: GetRows,
    ) -> None:
        total_parts = self.module.unflatten_parameters(total)
        seed, worker_index = self.sampler.seed, self.sampler.worker_indices[worker]
        for microbatch_index, microbatch in enumerate(self._split_microbatches(row_count)):
            get_seed = partial(
                _derive_pass_seed, seed, worker_index, batch.stream, microbatch_index
            )
            scale = self._worker_weights[worker] * (microbatch.stop - microbatch.start) / row_count
            rows: Batch = ()
            versions: list[int] = []
            # The first term goes last, so that every term sees the buffers from before its update.
            for term_index, (weight, point) in reversed(list(enumerate(terms))):
                # A model may modify its input in place, as `Dropout(inplace=True)` does.
                if not rows or versions != _get_versions(rows):
                    rows = get_rows(worker, microbatch)
                    versions = _get_versions(rows)
                with self._launcher.fork_rng(batch.step, get_seed, self.module.device):
                    loss = self._compute_loss(worker, point[worker], rows)
                self._accumulate(total_parts, weight * scale, self._compute_gradients(loss))
                is_first_pass = term_index == microbatch_index == batch.stream == 0
                if self._training and is_first_pass and self.buffers.shape[1]:
                    self.buffers[worker] = self.module.get_flat_buffers()

    def _open_batch(self, batch: BatchKey) -> GetRows:
        if self._launcher.uses_static_buffers and batch.size != "full":
            rows = self._launcher.load_batch(batch, self._load_rows)
            return lambda *index: tuple(tensor[index].clone() for tensor in rows)
        # One microbatch at a time, since the rows of all workers may not fit in memory.
        indices, seeds = self._sample_indices(batch)
        return lambda *index: self.dataset.get_batch(
            indices[index], None if seeds is None else seeds[index]
        )

    def _load_rows(self, batch: BatchKey) -> Batch:
        return self.dataset.get_batch(*self._sample_indices(batch))

    def _sample_indices(self, batch: BatchKey) -> tuple[Tensor, Tensor | None]:
        """The row indices, and their augmentation seeds if the problem augments."""
        max_size = max(self.sampler.get_batch_sizes(batch))
        ((indices, seeds, _),) = self.sampler.iter_microbatches(batch, max_size)
        return indices, seeds if self.module.problem.augment != "off" else None

    def _split_microbatches(self, row_count: int) -> list[slice]:
        """Equal parts of a large batch. One of `batch_size` is not split, because of BatchNorm."""
        max_size = max(self.microbatch_size, 0 if self.batch_size == "full" else self.batch_size)
        count = -(-row_count // max_size)
        bounds = (row_count * index // count for index in range(count + 1))
        return [slice(*pair) for pair in pairwise(bounds)]

    def _compute_loss(self, worker: int, point: Tensor, rows: Batch) -> Tensor:
        self.module.bind_parameters(point)
        if self.buffers.shape[1]:
            self.module.load_flat_buffers(self.buffers[worker])
        with torch.enable_grad(), self._autocast():
            loss: Tensor = self.module(rows)
        return loss

    def _compute_gradients(self, loss: Tensor) -> Gradients:
        if not loss.requires_grad:
            raise InputError(
                "The loss has no gradient in x or y; compute it from the x and y that loss() is "
                "given, without detach() or no_grad()."
            )
        gradients = torch.autograd.grad(loss, self.module.trainable_parameters, allow_unused=True)
        if not self._training:
            self.module.check_gradient_flow(loss, gradients)
        return gradients

    def _accumulate(self, totals: list[Tensor], weight: Pair, gradients: Gradients) -> None:
        x_count = self.module.x_parameter_count
        for indices, alpha in (
            (range(x_count), weight.x),
            (range(x_count, len(totals)), -weight.y),
        ):
            used = {i: gradient for i in indices if (gradient := gradients[i]) is not None}
            if used:
                torch._foreach_add_([totals[i] for i in used], list(used.values()), alpha=alpha)

    def _autocast(self) -> AbstractContextManager[object]:
        if self._autocast_dtype is None or not self._training:
            return nullcontext()
        # The cache would keep the casts of one worker's parameters for the next.
        return torch.autocast(self.module.device.type, self._autocast_dtype, cache_enabled=False)


def _derive_pass_seed(seed: int, worker_index: int, stream: int, microbatch: int, step: int) -> int:
    return derive_seed(seed, worker_index, step, stream, microbatch)


def _get_versions(rows: Batch) -> list[int]:
    return [tensor._version for tensor in rows]
