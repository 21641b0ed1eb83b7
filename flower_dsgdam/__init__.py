"""Decentralized minimax training for Flower.

Names are imported on first use, so that the CLI starts without torch, and a peer without flwr.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flower_dsgdam.algorithms.method import Advice, Method
    from flower_dsgdam.algorithms.oracle import Oracle, Pair
    from flower_dsgdam.distributed.gossip import Gossip
    from flower_dsgdam.errors import InputError, RunError
    from flower_dsgdam.experiments.comparison import compare
    from flower_dsgdam.flower.client import add_handlers, make_client_app
    from flower_dsgdam.flower.strategy import (
        LocalSGDA,
        LocalSGDAPlus,
        SmoothedDSGDAM,
        make_strategy,
    )
    from flower_dsgdam.metrics.specs import MetricDirection, MetricScale, MetricSpec
    from flower_dsgdam.problems import AUC, Fair, Problem, Quadratic, Robust
    from flower_dsgdam.runtime.launcher import launch
    from flower_dsgdam.runtime.simulator import Result, simulate
    from flower_dsgdam.storage.saved_model import load_model

_EXPORTS_BY_MODULE = {
    "algorithms.method": ("Advice", "Method"),
    "algorithms.oracle": ("Oracle", "Pair"),
    "errors": ("InputError", "RunError"),
    "runtime.launcher": ("launch",),
    "flower.client": ("add_handlers", "make_client_app"),
    "flower.strategy": ("LocalSGDA", "LocalSGDAPlus", "SmoothedDSGDAM", "make_strategy"),
    "distributed.gossip": ("Gossip",),
    "metrics.specs": ("MetricDirection", "MetricScale", "MetricSpec"),
    "problems": ("AUC", "Fair", "Problem", "Quadratic", "Robust"),
    "experiments.comparison": ("compare",),
    "storage.saved_model": ("load_model",),
    "runtime.simulator": ("Result", "simulate"),
}

__all__ = [
    "AUC",
    "Advice",
    "Fair",
    "Gossip",
    "InputError",
    "LocalSGDA",
    "LocalSGDAPlus",
    "Method",
    "MetricDirection",
    "MetricScale",
    "MetricSpec",
    "Oracle",
    "Pair",
    "Problem",
    "Quadratic",
    "Result",
    "Robust",
    "RunError",
    "SmoothedDSGDAM",
    "add_handlers",
    "compare",
    "launch",
    "load_model",
    "make_client_app",
    "make_strategy",
    "simulate",
]


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
