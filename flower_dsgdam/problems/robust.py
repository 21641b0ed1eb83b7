"""Robust regression and classification, against one perturbation that all rows share."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.functional import cross_entropy

from flower_dsgdam.algorithms.method import check_hyperparameter
from flower_dsgdam.data.dataset import Batch
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
from flower_dsgdam.models.builtin import TargetScaler, forward_checked
from flower_dsgdam.problems.problem import DatasetStatistics
from flower_dsgdam.problems.supervised import SupervisedProblem

ATTACK_STEPS = 10


class Perturbation(nn.Module):
    """y: δ, and `lean` in [−radius, radius], which sets the weight `q = (1 + lean/radius) / 2`."""

    def __init__(self, shape: tuple[int, ...], radius: float) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.zeros(shape))
        self.lean = nn.Parameter(torch.tensor(float(radius)))


class _PerturbationResult(NamedTuple):
    loss: float
    accuracy: float
    ascent_direction: Tensor
    """The normalized gradient of the loss with respect to δ."""


@dataclass
class Robust(SupervisedProblem):
    """`min_w max_{‖δ‖ ≤ radius} mean loss(model_w(a + δ), b)`.

    The loss is the cross-entropy for classification, and half the squared error for regression.

    That objective has no saddle point: the model's biases absorb δ, which then oscillates between
    opposite sides of the ball. So the loss weights `+δ` by q and `−δ` by `1 − q`. The maximum over
    δ and q equals the original maximum, and the two signs can reach an equilibrium.
    """

    radius: float = 1.0

    metric_specs = (
        MetricSpec("test_accuracy", MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL),
        MetricSpec("robust_accuracy", MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL),
        MetricSpec("test_loss", MetricDirection.MINIMIZE),
        MetricSpec("robust_loss", MetricDirection.MINIMIZE),
    )

    def __post_init__(self) -> None:
        check_hyperparameter("radius", self.radius, self.radius > 0, "> 0")

    @property
    def output_size(self) -> int:
        return 1 if self.population.shares is None else len(self.population.shares)

    def extend_statistics(
        self, statistics: DatasetStatistics, train: EvaluationShard
    ) -> DatasetStatistics:
        if statistics.shares is not None:
            return statistics
        labels = train.dataset.targets[train.indices].double().cpu().numpy()
        mean = float(train.all_reduce_sum(labels.sum())) / statistics.rows
        variance = float(train.all_reduce_sum(((labels - mean) ** 2).sum())) / statistics.rows
        return replace(statistics, label_moments=(mean, variance**0.5 or 1.0))

    def variables(self) -> tuple[nn.Module, Perturbation]:
        model = self.build_model(self.output_size)
        if self.population.shares is None and isinstance(self.model, str):
            model = TargetScaler(model, *self.population.label_moments)
        return model, Perturbation(self.population.shape, self.radius)

    def loss(self, x: nn.Module, y: Perturbation, batch: Batch) -> Tensor:
        # One forward pass: in separate passes, BatchNorm would subtract δ with the batch mean.
        outputs = forward_checked(
            x, torch.cat([batch[0] + y.delta, batch[0] - y.delta]), self.output_size
        )
        plus_loss, minus_loss = (
            self._compute_loss(half, batch[-1].flatten()) for half in outputs.chunk(2)
        )
        loss = minus_loss + (1 + y.lean / self.radius) / 2 * (plus_loss - minus_loss)
        return loss / x.spread.square() if isinstance(x, TargetScaler) else loss

    def _compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.population.shares is None:
            return (outputs.squeeze(1) - targets).square().mean() / 2
        return cross_entropy(outputs, targets.long())

    def project_batched(self, ys: Tensor, shape: torch.Size) -> Tensor:
        delta, lean = ys[:, :-1], ys[:, -1:]
        return torch.cat([delta.renorm(2, 0, self.radius), lean.renorm(2, 0, self.radius)], 1)

    def get_dual_step_size(self) -> float:
        # δ must adapt faster than the model, or the model becomes robust in only one direction.
        return 30 * self.radius

    def compute_metrics(
        self, x: nn.Module, y: Perturbation, test: EvaluationShard
    ) -> dict[str, float]:
        """The metrics without perturbation, and the worst ones under a new PGD attack."""
        clean = self._evaluate_perturbation(x, torch.zeros_like(y.delta), test)
        robust_loss, robust_accuracy = clean.loss, clean.accuracy
        # A model trained against `+δ` is often most vulnerable to `−δ`.
        for sign in (1, -1):
            delta = sign * self.radius * clean.ascent_direction
            for attack_step in range(ATTACK_STEPS):
                attacked = self._evaluate_perturbation(x, delta, test)
                robust_loss = max(robust_loss, attacked.loss)
                robust_accuracy = min(robust_accuracy, attacked.accuracy)
                delta = delta + 2 * self.radius * attacked.ascent_direction / (1 + attack_step / 2)
                delta = delta / (delta.norm() / self.radius).clamp(min=1)
        metrics = {"test_loss": clean.loss, "robust_loss": robust_loss}
        if self.population.shares is None:
            return metrics
        return {"test_accuracy": clean.accuracy, "robust_accuracy": robust_accuracy} | metrics

    def _evaluate_perturbation(
        self, x: nn.Module, delta: Tensor, test: EvaluationShard
    ) -> _PerturbationResult:
        # One reduction for the row count, the loss, the correct count and the gradient.
        sums = delta.new_zeros(3 + delta.numel(), dtype=torch.float64)
        delta = delta.detach().requires_grad_()
        # cuDNN's recurrent layers have no gradient in evaluation mode.
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in x.modules())
        for batch in test.iter_batches():
            row_count, targets = len(batch[0]), batch[-1].flatten()
            with torch.enable_grad(), cudnn.flags(enabled=False) if is_recurrent else nullcontext():
                outputs = forward_checked(x, batch[0] + delta, self.output_size)
                loss = self._compute_loss(outputs, targets) * row_count
                sums[3:] += torch.autograd.grad(loss, delta)[0].flatten()
            sums[0] += row_count
            sums[1] += loss.detach()
            if self.population.shares is not None:
                sums[2] += (outputs.argmax(1) == targets).sum()
        totals = torch.from_numpy(test.all_reduce_sum(sums))
        return _PerturbationResult(
            loss=float(totals[1] / totals[0]),
            accuracy=float(totals[2] / totals[0]),
            ascent_direction=nn.functional.normalize(totals[3:], dim=0).to(delta).view_as(delta),
        )
