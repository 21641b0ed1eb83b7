"""Selects the fastest oracle that is correct for a module."""

import warnings

from flower_dsgdam.oracles.autograd import LoopedOracle
from flower_dsgdam.oracles.base import OracleInputs, StochasticOracle
from flower_dsgdam.oracles.linear_auc import LinearAucOracle
from flower_dsgdam.oracles.vmap import VmapOracle


def make_oracle(inputs: OracleInputs) -> StochasticOracle:
    if LinearAucOracle.supports(inputs.module):
        return LinearAucOracle(inputs)
    if len(inputs.shards.weights) > 1 and VmapOracle.supports(inputs.module):
        oracle = VmapOracle(inputs)
        if _passes_dry_run(oracle):
            return oracle
    return LoopedOracle(inputs)


def _passes_dry_run(oracle: VmapOracle) -> bool:
    """vmap rejects dropout, and losses that branch on values. Only a trial detects that."""
    try:
        with warnings.catch_warnings():
            # vmap would run such an operation in its own loop, which is slower than `LoopedOracle`.
            warnings.filterwarnings("error", "There is a performance drop")
            oracle.dry_run()
    except Exception:  # If the loss itself is invalid, the loop raises the same error later.
        return False
    return True
