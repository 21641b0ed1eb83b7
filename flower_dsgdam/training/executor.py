"""Runs a method's steps within one generation, and owns the tensors that they change."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from flower_dsgdam.algorithms.method import Method
from flower_dsgdam.algorithms.oracle import Oracle
from flower_dsgdam.algorithms.state import StateTensors
from flower_dsgdam.distributed.compression import CompressedGossip
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.gossip import Gossip, IdentityGossip
from flower_dsgdam.distributed.group import NonFiniteError, WorkerGroup
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.oracles.base import StochasticOracle
from flower_dsgdam.training.global_state import GlobalState
from flower_dsgdam.training.graph_cache import CapturedOracle, make_graph_cache
from flower_dsgdam.training.run_spec import RunSpec
from flower_dsgdam.training.state import WorkerStates

POLYNOMIAL_AVERAGING_DEGREE = 9
"""The running average weights step t by t⁸, so it lags by a tenth of the steps taken."""
NAN_CHECK_INTERVAL = 10


@dataclass(frozen=True)
class StepComponents:
    group: WorkerGroup
    oracle: StochasticOracle
    method: Method[Any]
    counters: Counters


class StepExecutor:
    def __init__(
        self,
        spec: RunSpec,
        components: StepComponents,
        global_state: GlobalState,
        workers: WorkerStates,
    ) -> None:
        """Takes ownership of the tensors of `workers`, and continues from them if valid."""
        self.group, self.oracle, self.method = (
            components.group,
            components.oracle,
            components.method,
        )
        self.step = global_state.step
        self._start_step = global_state.membership.generation_start_step
        self._local_steps = spec.local_steps
        self._gossip = _build_gossip(self.group, spec.config.compress, components.counters)
        self._identity_gossip = IdentityGossip()
        self._graphs = make_graph_cache(self.oracle)
        self._method_oracle: Oracle = (
            CapturedOracle(self.oracle, self._graphs) if self._graphs else self.oracle
        )

        # At a constant step size the iterate fluctuates with its batches, which averaging cancels.
        averages_iterates = not (
            spec.has_explicit_step_size
            or self.oracle.module.is_multilayer
            or spec.config.batch_size == "full"
        )
        self._average = workers.parameters if averages_iterates else None
        z = workers.parameters.clone() if averages_iterates else workers.parameters
        # A state that is about to be overwritten must not count gradients or update buffers.
        with self.oracle.measurement_mode(workers.state_valid):
            self.state = self.method.init(z, self.step, self.oracle)
        self._state_tensors = StateTensors(self.state)
        self._state_valid = True
        if workers.state_valid:
            self.load_state_dict(workers)

    @property
    def warnings(self) -> list[str]:
        return self._graphs.warnings if self._graphs else []

    def state_dict(self) -> WorkerStates:
        """Shares memory with the executor, so it changes with the next step."""
        return WorkerStates(
            self.group.local_workers,
            self.state.z if self._average is None else self._average,
            self.oracle.state_dict()["buffers"],
            self._state_tensors.state_dict(),
            self._gossip.state_dict(),
            self._state_valid,
        )

    def load_state_dict(self, workers: WorkerStates) -> None:
        self._state_tensors.load_state_dict(workers.method_state)
        self._gossip.load_state_dict(workers.gossip_state)
        self.oracle.load_state_dict({"buffers": workers.buffers})
        if self._average is not None:
            self._average.copy_(workers.parameters)

    def run_steps(
        self,
        count: int,
        should_pause: Callable[[int], bool] = lambda step: False,
        on_step_end: Callable[[int], object] = lambda step: None,
    ) -> None:
        """Take `count` steps, or fewer if `should_pause` is true before one."""
        z = self.state.z
        # Reading a value would synchronize a GPU, so there the next sync point detects a NaN.
        checks_nan = z.is_cpu
        with self.oracle.step_context():
            for _ in range(count):
                if should_pause(self.step):
                    return
                self._run_step()
                if (
                    checks_nan
                    and self.step % NAN_CHECK_INTERVAL == 0
                    and not math.isfinite(z.sum())
                ):
                    raise NonFiniteError
                on_step_end(self.step)

    def _run_step(self) -> None:
        step = self.step
        self.group.check_membership(step)
        gossip = self._identity_gossip if (step + 1) % self._local_steps else self._gossip
        self._state_valid = False
        if self._graphs and (variant := self._get_capturable_variant(step)) is not None:
            key = (variant, gossip is self._gossip)
            self._graphs.run(key, step, partial(self._call_method, step, gossip), self._get_tensors)
        else:
            self._call_method(step, gossip)
        if self._average is not None:
            degree = POLYNOMIAL_AVERAGING_DEGREE
            self._average.lerp_(self.state.z, degree / (degree + step - self._start_step))
        self.step, self._state_valid = step + 1, True

    def _call_method(self, step: int, gossip: Gossip) -> None:
        gossip.begin_step()
        self._state_tensors.copy_back(
            self.method.step(self.state, step, self._method_oracle, gossip)
        )

    def _get_capturable_variant(self, step: int) -> Hashable | None:
        # A subclass may change what a step does, so it does not inherit its parent's variants.
        if self.group.supports_capture and "get_step_variant" in vars(type(self.method)):
            return self.method.get_step_variant(step, self.oracle)
        return None

    def _get_tensors(self) -> list[Tensor]:
        """The tensors that `_call_method` modifies."""
        components = (self._state_tensors, self._gossip, self.oracle)
        return [tensor for component in components for tensor in component.state_dict().values()]


def _build_gossip(group: WorkerGroup, compress: str, counters: Counters) -> Gossip:
    gossip = GroupGossip(group, counters)
    return gossip if compress == "none" else CompressedGossip(gossip, compress)
