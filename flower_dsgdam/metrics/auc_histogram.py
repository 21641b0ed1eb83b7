"""Global AUC and threshold, from histograms: those can be summed over workers, unlike AUCs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flower_dsgdam.metrics.evaluation_shard import EvaluationShard

BIN_COUNT = 4096


@dataclass(frozen=True)
class ScoreHistogram:
    """Score counts by class, in bins of equal width in `arctan((score − center) / scale)`.

    The bins cover the real line, and outliers do not reduce the resolution of the other scores.
    """

    negatives: NDArray[np.float64]
    positives: NDArray[np.float64]
    center: float
    scale: float

    @classmethod
    def from_shard(
        cls, scorer: Callable[[Tensor], Tensor], shard: EvaluationShard
    ) -> "ScoreHistogram":
        """The histogram over all processes' shards. This is a collective operation."""
        chunks = [scorer(batch[0]) for batch in shard.iter_batches()]
        scores = np.nan_to_num(torch.cat(chunks).cpu().numpy() if chunks else np.zeros(0))
        scores, moments = scores.astype(np.float64), np.zeros(3)
        if len(scores):
            low, median, high = np.percentile(scores[:: len(scores) // 1024 + 1], [5, 50, 95])
            moments = len(scores) * np.array([1, median, (high - low) / 3 or scores.std()])
        row_count, center, scale = shard.all_reduce_sum(moments)
        center, scale = center / max(row_count, 1), scale / max(row_count, 1) or 1.0

        fractional_bins = (np.arctan((scores - center) / scale) / np.pi + 0.5) * BIN_COUNT
        classes = shard.dataset.targets[shard.indices].cpu().numpy()
        bins = fractional_bins.astype(np.int64).clip(max=BIN_COUNT - 1) + BIN_COUNT * classes
        counts = shard.all_reduce_sum(np.bincount(bins, minlength=2 * BIN_COUNT))
        negatives, positives = counts.reshape(2, BIN_COUNT)
        return cls(negatives, positives, float(center), float(scale))

    @property
    def auc(self) -> float:
        """NaN if all rows have the same class."""
        pair_count = self.negatives.sum() * self.positives.sum()
        if not pair_count:
            return float("nan")
        negatives_below = np.cumsum(self.negatives) - self.negatives / 2
        return float((self.positives * negatives_below).sum() / pair_count)

    @property
    def best_f1_threshold(self) -> float:
        true_positives = np.cumsum(self.positives[::-1])[::-1]
        predicted_positives = true_positives + np.cumsum(self.negatives[::-1])[::-1]
        half_f1 = (true_positives / np.maximum(predicted_positives + true_positives[0], 1))[1:]
        # Among tied bins, the median one has the widest margin on both sides.
        best_bins = np.flatnonzero(half_f1 == half_f1.max()) + 1
        bin_edge = best_bins[len(best_bins) // 2] / BIN_COUNT
        return float(self.center + self.scale * np.tan((bin_edge - 0.5) * np.pi))
