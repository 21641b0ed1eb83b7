"""The field of the linear AUC problem in closed form, for all workers at once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT, BatchKey, WeightedPoint
from flower_dsgdam.data import SparseDataset
from flower_dsgdam.oracles.base import OracleInputs, StochasticOracle
from flower_dsgdam.oracles.batch_matrix import BatchMatrix, build_batch_matrix, make_gather_fn
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.problems.auc import AUC

MAX_MICROBATCH_ELEMENTS = 1 << 23
MIN_MICROBATCH_SIZE = 16
"""For each worker: about as much memory as its state takes anyway."""


class _Microbatch(NamedTuple):
    matrix: BatchMatrix
    class_weights: Tensor
    """Each row's weight, under its class: `[workers, 2, rows]`."""
    row_weights: Tensor
    """The sum over the classes: `[workers, 1, rows]`."""
    class_weight_sums: Tensor
    """The sum over the rows: `[workers, 1, 2]`."""


class LinearAucOracle(StochasticOracle):
    """For `z = (w, b, a, y)`, with weight `c = 2π` and sign `σ = 1` on negative rows, and
    `c = 2(1−π)`, `σ = −1` on positive ones, the field is a mean over rows of::

        w:  c (h − center + σ (1 + y)) · row        center:  c (center − h)
        y:  2π(1−π) y − c σ h

    That is affine in z, so the terms of an estimator are summed first and cost one product.
    """

    closed_form = True

    def __init__(self, inputs: OracleInputs) -> None:
        super().__init__(inputs)
        problem, new_tensor = inputs.module.problem, self.weights.new_tensor
        assert isinstance(problem, AUC)
        pi, worker_count = float(problem.positive_fraction), len(self.weights)
        self._class_factors = new_tensor([[2 * pi], [2 * (1 - pi)]])
        self._y_curvature = (2 * pi * (1 - pi) * self.weights).unsqueeze(1)
        self._penalty = (2 * problem.regularization * self.weights).unsqueeze(1)
        self._signs, self._one = new_tensor([[[1, -1]]]), new_tensor(1)
        self._full_batch_weights = self.weights / new_tensor(self.sampler.lengths).unsqueeze(1)
        self._splits = [self.x_size - 2, 2, 1]
        max_rows = MAX_MICROBATCH_ELEMENTS // (self._estimate_row_elements() * worker_count)
        self._max_rows = max(MIN_MICROBATCH_SIZE, max_rows)
        self._blocks: dict[tuple[int, int], tuple[Tensor, list[tuple[Tensor, ...]]]] = {}
        self._full_batch_cache: list[_Microbatch] = []
        self._gather = None
        if self.batch_size != "full" and self.batch_size <= self._max_rows:
            self._gather = make_gather_fn(self.dataset, worker_count, self.batch_size)

    @staticmethod
    def supports(module: MinimaxModule) -> bool:
        """A subclass of `AUC` may have another loss."""
        return type(module.problem) is AUC and module.problem.model == "linear"

    def _estimate_row_elements(self) -> int:
        if not isinstance(self.dataset, SparseDataset):
            return self._splits[0]
        row_count = len(self.dataset)
        sample = torch.arange(0, row_count, row_count // 256 + 1, device=self.module.device)
        return 8 * (1 + len(self.dataset.get_entries(sample)[0]) // len(sample))

    def _add_fields(self, total: Tensor, batch: BatchKey, terms: tuple[WeightedPoint, ...]) -> None:
        if all(weight.x == weight.y for weight, _ in terms):
            self._add_sum(total, batch, terms)
            return
        for weight, point in terms:
            field = torch.zeros_like(total)
            self._add_sum(field, batch, ((UNIT_WEIGHT, point),))
            total.addcmul_(field, self.rate(weight))

    def _add_sum(self, total: Tensor, batch: BatchKey, terms: tuple[WeightedPoint, ...]) -> None:
        total_w, total_centers, total_y = total.unsqueeze(1).split_with_sizes(self._splits, 2)
        (weight, z), *other_terms = terms
        weight_sum = weight.x
        if weight_sum != 1:
            z = z * weight_sum
        for weight, point in other_terms:
            z, weight_sum = z.add(point, alpha=weight.x), weight_sum + weight.x
        w, centers, y = z.unsqueeze(1).split_with_sizes(self._splits, 2)

        offsets = torch.add(y, self._one, alpha=weight_sum).mul(self._signs).sub_(centers)
        for matrix, class_weights, row_weights, class_weight_sums in self._get_microbatches(batch):
            scores = matrix.matvec(w)
            score_sums = torch.bmm(scores, class_weights.mT)
            total_w += matrix.rmatvec(scores.mul_(row_weights).baddbmm_(offsets, class_weights))
            total_centers.addcmul_(class_weight_sums, centers).sub_(score_sums)
            total_y += score_sums.diff()
        total_y.addcmul_(y, self._y_curvature)

        for weight, point in terms:
            w = point.unsqueeze(1).narrow(2, 0, self._splits[0])
            denominator = torch.addcmul(self._one, w, w)
            total_w.addcdiv_(w * self._penalty, denominator.mul_(denominator), value=weight.x)

    def _get_microbatches(self, batch: BatchKey) -> Iterable[_Microbatch]:
        if batch.size == "full":
            if max(self.sampler.lengths) > self._max_rows:
                return self._iter_full_batch()
            self._full_batch_cache = self._full_batch_cache or list(self._iter_full_batch())
            return self._full_batch_cache
        if batch.size > self._max_rows:
            (indices,) = self._launcher.load_batch(batch, self._load_indices)
            weights = self.weights / batch.size
            return (
                self._build_microbatch(part, weights) for part in indices.split(self._max_rows, 1)
            )
        indices, *class_weights = self._launcher.load_batch(batch, self._load_small_batch)
        if self._gather and batch.size == self.batch_size:
            return [_Microbatch(self._gather(indices), *class_weights)]
        return [_Microbatch(build_batch_matrix(self.dataset, indices), *class_weights)]

    def _load_indices(self, batch: BatchKey) -> tuple[Tensor]:
        assert batch.size != "full"
        return (next(self.sampler.iter_microbatches(batch, batch.size)).indices,)

    def _load_small_batch(self, batch: BatchKey) -> tuple[Tensor, ...]:
        """The row indices and their weights, which are computed for a block of steps at once."""
        step, size, stream = batch
        assert size != "full"
        first_step, (indices, _, _) = self.sampler.get_index_block(step, size, stream)
        block = self._blocks.get((size, stream))
        if block is None or block[0] is not indices:
            tensors = (indices, *self._compute_class_weights(indices, self.weights / size))
            by_step = list(zip(*(tensor.unbind() for tensor in tensors), strict=True))
            block = self._blocks[size, stream] = indices, by_step
        return block[1][step - first_step]

    def _iter_full_batch(self) -> Iterator[_Microbatch]:
        batch = BatchKey(0, "full", 0)
        for indices, _, valid_mask in self.sampler.iter_microbatches(batch, self._max_rows):
            assert valid_mask is not None
            yield self._build_microbatch(indices, self._full_batch_weights * valid_mask)

    def _build_microbatch(self, indices: Tensor, weights: Tensor) -> _Microbatch:
        matrix = build_batch_matrix(self.dataset, indices)
        return _Microbatch(matrix, *self._compute_class_weights(indices, weights))

    def _compute_class_weights(
        self, indices: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        positive = self.dataset.targets.take(indices) * weights
        by_class = torch.stack([weights - positive, positive], -2).mul_(self._class_factors)
        return by_class, by_class.sum(-2, keepdim=True), by_class.sum(-1).unsqueeze(-2)

    def compute_curvature_moments(self) -> tuple[float, float]:
        weights, square_sum, plain_sum = self._full_batch_weights.unsqueeze(1), 0.0, 0.0
        for matrix, _, row_weights, _ in self._get_microbatches(BatchKey(0, "full", 0)):
            norms = (row_weights / weights * (1 + matrix.compute_square_norms())).double()
            square_sum += float(norms.square().sum())
            plain_sum += float(norms.sum())
        return square_sum, plain_sum
