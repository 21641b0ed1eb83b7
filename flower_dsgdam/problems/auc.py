"""AUC maximization as a minimax problem (Ying, Wen and Lyu 2016; Eq. 9 of the paper)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flower_dsgdam.algorithms.method import check_hyperparameter
from flower_dsgdam.algorithms.oracle import Pair
from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.metrics.auc_histogram import ScoreHistogram
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.models.builtin import forward_checked
from flower_dsgdam.problems.supervised import SupervisedProblem


class Scorer(nn.Module):
    """x: a scoring model, and the mean scores `b` of negative and `a` of positive rows."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.centres = nn.ParameterList([torch.zeros(2)])

    def forward(self, inputs: Tensor) -> Tensor:
        return forward_checked(self.model, inputs, 1).squeeze(1)


@dataclass
class AUC(SupervisedProblem):
    """With score h, and π the fraction of positive rows over all workers::

        (1−π)(h−a)²·[pos] + π(h−b)²·[neg] + 2(1+y)·h·(π·[neg] − (1−π)·[pos]) − π(1−π)y²

    plus `regularization · Σ w² / (1 + w²)` over the model's weights.
    """

    regularization: float = 0.001

    target = "binary"
    metric_specs = (MetricSpec("test_auc", MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL),)

    def __post_init__(self) -> None:
        check_hyperparameter(
            "regularization", self.regularization, self.regularization >= 0, ">= 0"
        )

    def variables(self) -> tuple[Scorer, Tensor]:
        return Scorer(self.build_model(1, bias=False)), torch.zeros(1)

    @property
    def positive_fraction(self) -> Tensor:
        assert self.population.shares is not None
        return self.population.shares[1]

    def loss(self, x: Scorer, y: Tensor, batch: Batch) -> Tensor:
        scores, is_positive = x(batch[0]), batch[-1] == 1
        pi, (b, a) = self.positive_fraction, x.centres[0]
        dual_term = 2 * (1 + y) * scores
        row_losses = torch.where(
            is_positive,
            (1 - pi) * ((scores - a) ** 2 - dual_term),
            pi * ((scores - b) ** 2 + dual_term),
        )
        loss = row_losses.mean() - pi * (1 - pi) * y.square().sum()
        if self.regularization:
            squares = (weights.square() for weights in x.model.parameters())
            loss = loss + self.regularization * sum((w2 / (1 + w2)).sum() for w2 in squares)
        return loss

    def get_model(self, x: nn.Module) -> nn.Module:
        return x.get_submodule("model")

    def get_default_step_size(self, batch_size: int) -> Pair:
        # The objective scales with π(1−π); a positive row's gradient in a small batch does not.
        pi = float(self.positive_fraction)
        step_size = 0.02 / (pi * (1 - pi) + 1 / batch_size)
        return Pair(step_size, step_size)

    def compute_metrics(self, x: Scorer, y: Tensor, test: EvaluationShard) -> dict[str, float]:
        return {"test_auc": ScoreHistogram.from_shard(x, test).auc}

    def compute_threshold(self, x: Scorer, train: EvaluationShard) -> float:
        return ScoreHistogram.from_shard(x, train).best_f1_threshold
