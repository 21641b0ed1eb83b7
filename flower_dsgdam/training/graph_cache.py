"""Replaces work that repeats, a step or its gradients, with the replay of a verified graph."""

import logging
import random
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from flower_dsgdam.algorithms.oracle import BatchKey, Oracle, Pair, WeightedPoint
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.oracles.base import StochasticOracle
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.training.cuda_graph import CudaGraph, detect_synchronization, is_capture_enabled
from flower_dsgdam.training.static_inputs import (
    CapturingLauncher,
    Graph,
    RecordingLauncher,
    StaticInputs,
)

log = logging.getLogger(__name__)

MAX_GRAPH_COUNT = 8
MAX_KEY_COUNT = 64
"""More distinct keys than this mean that the work does not repeat."""
REPLAY_TOLERANCE = 0.01
"""Relative to the change that the step makes. Some CUDA kernels add in a varying order."""

MakeGraph = Callable[[torch.device, int], Graph]
GetTensors = Callable[[], list[Tensor]]


@dataclass
class _Entry:
    graph: Graph
    inputs: StaticInputs
    counters: Counters
    """What one run adds."""
    is_verified: bool = False


class _CaptureError(Exception):
    """The work must run eagerly. The message gives the cause."""


class GraphCache:
    """The first run of a key warms up, the second is captured, and the third verifies the graph."""

    def __init__(self, oracle: StochasticOracle, make_graph: MakeGraph) -> None:
        self.warnings: list[str] = []
        self._oracle, self._make_graph = oracle, make_graph
        self._seen_keys: set[Hashable] = set()
        self._entries: dict[Hashable, _Entry | None] = {}
        """None for a key that runs eagerly."""
        self._is_preparing = False

    def run(
        self, key: Hashable, step: int, function: Callable[[], object], get_tensors: GetTensors
    ) -> None:
        """Have the effect of `function`, which changes the tensors of `get_tensors` in place.

        Calls with equal `key` must launch the same kernels, apart from their batches and seeds.
        """
        entry = self._entries.get(key)
        if self._is_preparing or (entry is None and not self._should_capture(key)):
            function()
        elif entry and entry.is_verified:
            entry.graph.replay(entry.inputs.fill(step))
            self._oracle.counters.accumulate(entry.counters)
        else:
            self._is_preparing = True
            try:
                self._prepare(key, step, function, get_tensors)
            except _CaptureError as error:
                self._entries[key] = None
                self._warn(str(error))
            finally:
                self._is_preparing = False

    def _should_capture(self, key: Hashable) -> bool:
        if key in self._entries or len(self._entries) == MAX_GRAPH_COUNT:
            return False
        if key not in self._seen_keys and len(self._seen_keys) == MAX_KEY_COUNT:
            self._warn("the gradients' weights or tensors differ from step to step")
            return False
        return True

    def _prepare(
        self, key: Hashable, step: int, function: Callable[[], object], get_tensors: GetTensors
    ) -> None:
        """Has the effect of the eager `function`, whether or not it raises `_CaptureError`."""
        if key not in self._seen_keys:
            self._seen_keys.add(key)
            function()
        elif entry := self._entries.get(key):
            _verify_replay(entry, step, function, get_tensors())
            self._entries[key] = replace(entry, is_verified=True)
        else:
            self._entries[key] = self._capture(step, function)

    def _capture(self, step: int, function: Callable[[], object]) -> _Entry:
        oracle, module = self._oracle, self._oracle.module
        recorder = RecordingLauncher(step, module.device)
        host_state, counters_before = _get_host_state(module), copy(oracle.counters)
        with oracle.use_launcher(recorder), detect_synchronization(module.device) as sync_messages:
            function()
        inputs, counters_after = recorder.inputs, copy(oracle.counters)
        if sync_messages:
            raise _CaptureError("the step has a synchronizing operation, such as item()")
        if inputs.draws_on_host or _get_host_state(module) != host_state:
            raise _CaptureError("the loss changes Python state, or draws random numbers on the CPU")
        if not oracle.closed_form and _retains_autograd_graph(module):
            raise _CaptureError("the model keeps a tensor with a grad_fn between forward passes")
        try:
            graph = self._make_graph(module.device, len(inputs.random_passes))
            with (
                oracle.use_launcher(CapturingLauncher(step, inputs, graph)),
                module.flat_buffers.isolate(),
            ):
                graph.capture(function)
        except Exception as error:  # The eager run succeeded, so capture is the cause.
            raise _CaptureError(_describe_error(error)) from error
        finally:
            oracle.counters.accumulate(counters_after - oracle.counters)
        return _Entry(graph, inputs, counters_after - counters_before)

    def _warn(self, cause: str) -> None:
        if not self.warnings:
            self.warnings.append(f"Some steps run without a CUDA graph, which is slower: {cause}.")
            log.info("%s", self.warnings[0])


def _verify_replay(
    entry: _Entry, step: int, function: Callable[[], object], tensors: list[Tensor]
) -> None:
    try:
        initial, replayed = ([tensor.clone() for tensor in tensors] for _ in range(2))
    except torch.OutOfMemoryError as error:
        function()
        raise _CaptureError(_describe_error(error)) from error
    entry.graph.replay(entry.inputs.fill(step))
    torch._foreach_copy_(replayed, tensors)
    torch._foreach_copy_(tensors, initial)
    function()
    for expected, actual, before in zip(tensors, replayed, initial, strict=True):
        if expected.is_floating_point():
            error_norm, change_norm = (t.sub_(expected).norm() for t in (actual, before))
            matches = bool(error_norm <= REPLAY_TOLERANCE * change_norm)
        else:
            matches = actual.equal(expected)
        if not matches:
            raise _CaptureError("the first replay differs from the eager result")


def _get_host_state(module: MinimaxModule) -> object:
    """What a loss could change, and a replay would not: all state but the flat buffers."""
    flat_buffers = set(module.flat_buffers.get_buffers())
    values = [buffer for buffer in module.buffers() if buffer not in flat_buffers]
    for owner in (module.problem, *module.modules()):
        values += vars(owner).values()
    numbers = [value for value in values if isinstance(value, int | float)]
    tensors = [(v.data_ptr(), v._version) for v in values if _is_persistent_tensor(v)]
    numpy_state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    numpy_bytes = numpy_state["key"].tobytes()
    return repr(numbers), tensors, random.getstate(), numpy_bytes, numpy_state["pos"]


def _is_persistent_tensor(value: object) -> bool:
    """Excludes parameters, which are rebound, and activations, which a pass recomputes."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_inference())
    )


def _retains_autograd_graph(module: MinimaxModule) -> bool:
    """Such a graph ties a parameter to the default stream, which would invalidate a capture."""

    def get_metadata(parameter: Tensor) -> Any:
        # The node outlives this call only if something else references it.
        return get_gradient_edge(parameter).node.metadata

    for parameter in module.trainable_parameters:
        get_metadata(parameter)["is_retained"] = True
    return any(map(get_metadata, module.trainable_parameters))


def _describe_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"capture raised {type(error).__name__} ({first_line:.120})"


def make_graph_cache(oracle: StochasticOracle) -> GraphCache | None:
    return GraphCache(oracle, CudaGraph) if is_capture_enabled(oracle.module.device) else None


class CapturedOracle(Oracle):
    """Captures the gradients alone, for a step that cannot be captured as a whole."""

    def __init__(self, oracle: StochasticOracle, graphs: GraphCache) -> None:
        self._oracle, self._graphs = oracle, graphs
        self.batch_size, self.x_size, self.scratch = (
            oracle.batch_size,
            oracle.x_size,
            oracle.scratch,
        )

    def add_fields(self, total: Tensor, batch: BatchKey, *terms: WeightedPoint) -> Tensor:
        # A graph holds addresses, so it serves any tensors that have the same ones.
        tensors = (total, *(point for _, point in terms))
        layouts = tuple((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors)
        key = (batch.size, batch.stream, tuple(weight for weight, _ in terms), layouts)
        self._graphs.run(
            key,
            batch.step,
            lambda: self._oracle.add_fields(total, batch, *terms),
            lambda: [total, *self._oracle.state_dict().values()],
        )
        return total

    def project(self, z: Tensor) -> Tensor:
        return self._oracle.project(z)

    def rate(self, pair: Pair) -> Tensor:
        return self._oracle.rate(pair)

    def coin(self, step: int) -> float:
        return self._oracle.coin(step)
