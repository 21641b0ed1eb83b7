"""Fair classification: upweight the classes with the highest loss (Eq. 8 of the paper)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from flower_dsgdam.algorithms.method import check_hyperparameter
from flower_dsgdam.algorithms.oracle import Pair
from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.models.builtin import forward_checked
from flower_dsgdam.problems.supervised import SupervisedProblem


@dataclass
class Fair(SupervisedProblem):
    """`Σ_c y_c L_c(x) − λ/2 ‖y‖²`, with y on the simplex and λ the `uniformity`."""

    uniformity: float = 1.0

    target = "class"
    metric_specs = (
        MetricSpec("test_accuracy", MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL),
        MetricSpec("worst_class_accuracy", MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL),
    )

    def __post_init__(self) -> None:
        check_hyperparameter("uniformity", self.uniformity, self.uniformity >= 0, ">= 0")

    @property
    def class_proportions(self) -> Tensor:
        assert self.population.shares is not None
        return self.population.shares

    def variables(self) -> tuple[nn.Module, Tensor]:
        class_count = len(self.class_proportions)
        return self.build_model(class_count), torch.full((class_count,), 1 / class_count)

    def loss(self, x: nn.Module, y: Tensor, batch: Batch) -> Tensor:
        classes = batch[-1]
        losses = cross_entropy(forward_checked(x, batch[0], len(y)), classes, reduction="none")
        # Global proportions keep this unbiased if a batch or a shard lacks some classes.
        weights = y.gather(0, classes) / self.class_proportions[classes]
        return (weights * losses).mean() - self.uniformity / 2 * y.square().sum()

    def project_batched(self, ys: Tensor, shape: torch.Size) -> Tensor:
        ranks = torch.arange(1, ys.shape[1] + 1, device=ys.device)
        thresholds = (ys.sort(descending=True).values.cumsum(1) - 1) / ranks
        return (ys - thresholds.amax(1, keepdim=True)).clamp(min=0)

    def get_default_step_size(self, batch_size: int) -> Pair:
        return Pair(0.03, 0.002)

    def compute_metrics(self, x: nn.Module, y: Tensor, test: EvaluationShard) -> dict[str, float]:
        counts = torch.zeros(2, len(y), dtype=torch.int64, device=y.device)
        for batch in test.iter_batches():
            classes = batch[-1]
            counts[0] += classes.bincount(minlength=len(y))
            predictions = forward_checked(x, batch[0], len(y)).argmax(1)
            counts[1] += classes[predictions == classes].bincount(minlength=len(y))
        row_counts, correct_counts = test.all_reduce_sum(counts)
        is_present = row_counts > 0
        return {
            "test_accuracy": float(correct_counts.sum() / row_counts.sum()),
            "worst_class_accuracy": float(
                (correct_counts[is_present] / row_counts[is_present]).min()
            ),
        }
