"""Static buffers for all that differs between two steps, so that one step's kernels serve many."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import BatchKey, Pair
from flower_dsgdam.oracles.kernel_launcher import GetSeed, KernelLauncher, LoadBatch
from flower_dsgdam.seeding import fork_rng, get_default_generator
from flower_dsgdam.training.cuda_graph import use_sync_debug_mode


class Graph(Protocol):
    """A recording of kernels, with a random generator for each forward pass that needs one."""

    def capture(self, function: Callable[[], object]) -> None:
        """Record the kernels of `function`, without running them."""

    def use_generator(self, index: int) -> AbstractContextManager[None]:
        """During capture, draw random numbers from the generator `index`."""

    def run_parallel(self, tasks: Iterable[Callable[[], None]]) -> None:
        """During capture, record `tasks` as independent branches."""

    def replay(self, seeds: list[int]) -> None:
        """Run the kernels, with a seed for each generator."""


class _StaticBatch(NamedTuple):
    load: LoadBatch
    buffers: tuple[Tensor, ...]


class _RandomPass(NamedTuple):
    step_offset: int
    get_seed: GetSeed


@dataclass
class StaticInputs:
    """The inputs of one recorded step. Steps are relative to that step."""

    batches: dict[BatchKey, _StaticBatch] = field(default_factory=dict)
    rates: dict[Pair, Tensor] = field(default_factory=dict)
    """Referenced here, because the oracle's cache may drop them while a graph still reads them."""
    random_passes: dict[int, _RandomPass] = field(default_factory=dict)
    """The forward passes that draw random numbers, by their index among all passes."""
    draws_on_host: bool = False
    """Whether a pass on another device drew from the CPU's generator."""

    def fill(self, step: int) -> list[int]:
        """Load the batches of `step` into the buffers, and return its seeds."""
        for (offset, size, stream), (load, buffers) in self.batches.items():
            torch._foreach_copy_(buffers, load(BatchKey(step + offset, size, stream)))
        return [get_seed(step + offset) for offset, get_seed in self.random_passes.values()]


class RecordingLauncher(KernelLauncher):
    """Runs a step eagerly on new static buffers."""

    uses_static_buffers = True

    def __init__(self, step: int, device: torch.device) -> None:
        self.inputs, self._step, self._device, self._pass_count = StaticInputs(), step, device, 0

    def load_batch(self, batch: BatchKey, load: LoadBatch) -> tuple[Tensor, ...]:
        key = batch._replace(step=batch.step - self._step)
        if key not in self.inputs.batches:
            # Loading stays outside the graph, so it may synchronize.
            with use_sync_debug_mode(self._device, "default"):
                buffers = tuple(tensor.clone() for tensor in load(batch))
            self.inputs.batches[key] = _StaticBatch(load, buffers)
        return self.inputs.batches[key].buffers

    def load_rate(self, pair: Pair, load: Callable[[float, float], Tensor]) -> Tensor:
        return self.inputs.rates.setdefault(pair, load(pair.x, pair.y))

    @contextmanager
    def fork_rng(self, step: int, get_seed: GetSeed, device: torch.device) -> Iterator[None]:
        generator, host_generator = get_default_generator(device), torch.default_generator
        with fork_rng(get_seed(step), device):
            state, host_state = generator.get_state(), host_generator.get_state()
            yield
            if not generator.get_state().equal(state):
                self.inputs.random_passes[self._pass_count] = _RandomPass(
                    step - self._step, get_seed
                )
            if generator is not host_generator and not host_generator.get_state().equal(host_state):
                self.inputs.draws_on_host = True
        self._pass_count += 1


class CapturingLauncher(KernelLauncher):
    """Repeats a recorded step under capture. An input that was not recorded raises `KeyError`."""

    uses_static_buffers = True

    def __init__(self, step: int, inputs: StaticInputs, graph: Graph) -> None:
        self._step, self._inputs, self._graph, self._pass_count = step, inputs, graph, 0
        self._generator_indices = {index: i for i, index in enumerate(inputs.random_passes)}

    def load_batch(self, batch: BatchKey, load: LoadBatch) -> tuple[Tensor, ...]:
        return self._inputs.batches[batch._replace(step=batch.step - self._step)].buffers

    def load_rate(self, pair: Pair, load: Callable[[float, float], Tensor]) -> Tensor:
        return self._inputs.rates[pair]

    def fork_rng(
        self, step: int, get_seed: GetSeed, device: torch.device
    ) -> AbstractContextManager[None]:
        index = self._generator_indices.get(self._pass_count)
        self._pass_count += 1
        return nullcontext() if index is None else self._graph.use_generator(index)

    def run_independent(self, tasks: Iterable[Callable[[], None]]) -> None:
        self._graph.run_parallel(tasks)
