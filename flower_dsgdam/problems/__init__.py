"""The `Problem` base class and the built-in minimax problems."""

from flower_dsgdam.problems.auc import AUC
from flower_dsgdam.problems.fair import Fair
from flower_dsgdam.problems.problem import Problem
from flower_dsgdam.problems.quadratic import Quadratic
from flower_dsgdam.problems.robust import Robust

__all__ = ["AUC", "PROBLEMS", "Fair", "Problem", "Quadratic", "Robust"]

PROBLEMS: dict[str, type[Problem]] = {
    "auc": AUC,
    "fair": Fair,
    "robust": Robust,
    "quadratic": Quadratic,
}
