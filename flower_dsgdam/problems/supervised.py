"""The base class of the problems whose x is a built-in model or a user's module."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.models.builtin import build_model
from flower_dsgdam.problems.problem import Problem


@dataclass
class SupervisedProblem(Problem):
    """A problem whose x is a model from inputs to outputs."""

    model: str | nn.Module = "linear"
    augment: Literal["on", "off"] = field(default="on", kw_only=True)

    def build_model(self, output_size: int, *, bias: bool = True) -> nn.Module:
        if isinstance(self.model, nn.Module):
            return self.model
        return build_model(self.model, self.population.shape, output_size, bias=bias)

    @abstractmethod
    def compute_metrics(self, x: Any, y: Any, test: EvaluationShard) -> dict[str, float]:
        """The built-in metrics over the test rows of all workers."""

    def evaluate(self, x: Any, y: Any, test: EvaluationShard) -> dict[str, float]:
        """The results of `compute_metrics`, and of `metrics` if a subclass overrides it."""
        metrics = self.compute_metrics(x, y, test)
        if type(self).metrics is Problem.metrics:
            return metrics
        return metrics | super().evaluate(x, y, test)
