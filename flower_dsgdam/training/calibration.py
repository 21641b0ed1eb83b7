"""Measures the objective at the start of a generation, and derives the method's hyperparameters."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flower_dsgdam.algorithms.configuration import build_method
from flower_dsgdam.algorithms.method import Advice, Method
from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT, BatchKey, BatchSize
from flower_dsgdam.distributed.group import WorkerGroup
from flower_dsgdam.errors import InputError
from flower_dsgdam.oracles.base import StochasticOracle
from flower_dsgdam.training.global_state import GlobalState
from flower_dsgdam.training.run_spec import RunSpec
from flower_dsgdam.training.smoothness import estimate_smoothness

PROBE_STREAM = 3
MAX_PROBE_ELEMENTS = 1 << 24
MAX_CLOSED_FORM_PROBE_ROWS = 200_000
MAX_MULTILAYER_PROBE_ROWS = 128


def select_probe_batch(oracle: StochasticOracle, group: WorkerGroup) -> BatchKey:
    """The fixed batch on which gradient norms and smoothness are measured."""
    statistics, batch_rows = oracle.module.problem.population, _count_batch_rows(oracle, group)
    max_rows = MAX_PROBE_ELEMENTS // math.prod(statistics.shape)
    if oracle.closed_form:
        max_rows = MAX_CLOSED_FORM_PROBE_ROWS
    size: BatchSize = "full"
    if oracle.module.is_multilayer:
        size = min(batch_rows, MAX_MULTILAYER_PROBE_ROWS)
    elif statistics.rows > max_rows:
        size = max(batch_rows, max_rows // group.worker_count)
    return oracle.draw(0, size, PROBE_STREAM)


def calibrate(
    state: GlobalState, oracle: StochasticOracle, group: WorkerGroup, z: Tensor
) -> GlobalState:
    """`state` with the baseline gradient norm and the smoothness, as measured at `z`."""
    with oracle.measurement_mode():
        square_norms = _compute_initial_field(oracle, z).norm(dim=1).double().square().sum()
        if not square_norms.isfinite() and not state.step:
            raise InputError("The gradient is not finite at step 0; check the loss and the data.")
        norm = math.sqrt(float(group.all_reduce(square_norms)) / group.worker_count)
        baseline = max(state.divergence.baseline_gradient_norm, norm)
        state = replace(
            state, divergence=replace(state.divergence, baseline_gradient_norm=baseline)
        )
        if oracle.module.is_multilayer:
            return state
        probe_batch = select_probe_batch(oracle, group)
        batch_rows = _count_batch_rows(oracle, group)
        smoothness = estimate_smoothness(oracle, group, z, probe_batch, batch_rows)
        return replace(state, smoothness=smoothness)


def configure_method(
    spec: RunSpec, state: GlobalState, oracle: StochasticOracle, group: WorkerGroup
) -> Method[Any]:
    problem, batch_rows = oracle.module.problem, _count_batch_rows(oracle, group)
    advice = Advice(
        group.topology,
        batch_rows,
        spec.local_steps,
        state.smoothness,
        problem.get_default_step_size(batch_rows),
        problem.get_dual_step_size(),
    )
    use_paper_preset = spec.config.preset == "paper"
    rollback_count = state.divergence.rollback_count
    return build_method(
        spec.method, spec.method_overrides, use_paper_preset, advice, rollback_count
    )


def _count_batch_rows(oracle: StochasticOracle, group: WorkerGroup) -> int:
    if oracle.batch_size != "full":
        return oracle.batch_size
    return math.ceil(oracle.module.problem.population.rows / group.worker_count)


def _compute_initial_field(oracle: StochasticOracle, z: Tensor) -> Tensor:
    """This is the first call of the user's loss, so its errors are errors of the input."""
    batch = oracle.draw(0, stream=PROBE_STREAM)
    try:
        return oracle.add_fields(oracle.scratch[0].zero_(), batch, (UNIT_WEIGHT, z))
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, InputError | torch.OutOfMemoryError):
            raise
        shape = oracle.module.problem.population.shape
        raise InputError(
            f"The model or its loss does not fit the data, whose rows have shape {shape}: "
            f"{str(error).splitlines()[0].rstrip('.')}."
        ) from error
