"""A CUDA graph with parallel branches, and with a random generator for each forward pass."""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import cycle

import torch

from flower_dsgdam.seeding import get_default_generator

BRANCH_COUNT = 16


def is_capture_enabled(device: torch.device) -> bool:
    # Capture changes process-wide settings, which would disturb peers that run as threads.
    return (
        device.type == "cuda"
        and threading.current_thread() is threading.main_thread()
        and os.environ.get("DSGDAM_CUDA_GRAPHS") == "1"
    )


class CudaGraph:
    def __init__(self, device: torch.device, generator_count: int) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        self._generators = [torch.Generator(device) for _ in range(generator_count)]
        with torch.cuda.device(device):  # Registration allocates on the current device.
            for generator in self._generators:
                self._graph.register_generator_state(generator)

    def capture(self, function: Callable[[], object]) -> None:
        torch.cuda.synchronize(self._device)
        # The graph allocates from a private pool, which cannot reuse cached blocks.
        torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved(self._device)
        with torch.cuda.stream(_get_streams(self._device)[0]), _disable_gc():
            # This allocates generator state that all graphs share, in inference mode or not.
            with torch.inference_mode(False):
                self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                with use_sync_debug_mode(self._device, "error"):
                    function()
            finally:
                self._graph.capture_end()
        # Evaluation runs eagerly, and needs memory outside the pool.
        pool_bytes = torch.cuda.memory_reserved(self._device) - reserved_before
        if pool_bytes > torch.cuda.mem_get_info(self._device)[0]:
            raise torch.OutOfMemoryError("the graph would reserve most of the free GPU memory")

    @contextmanager
    def use_generator(self, index: int) -> Iterator[None]:
        default_generator = get_default_generator(self._device)
        previous = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self._generators[index])
        try:
            yield
        finally:
            default_generator.graphsafe_set_state(previous)

    def run_parallel(self, tasks: Iterable[Callable[[], None]]) -> None:
        main_stream, *branches = _get_streams(self._device)
        assignments = list(zip(tasks, cycle(branches)))
        with ExitStack() as joins:
            for stream in branches[: len(assignments)]:
                stream.wait_stream(main_stream)
                joins.callback(main_stream.wait_stream, stream)
            for task, stream in assignments:
                with torch.cuda.stream(stream):
                    task()

    def replay(self, seeds: list[int]) -> None:
        for generator, seed in zip(self._generators, seeds, strict=True):
            generator.manual_seed(seed)
        self._graph.replay()


@cache
def _get_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Shared by all graphs, because cuBLAS keeps a workspace for every stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(1 + BRANCH_COUNT)]


@contextmanager
def _disable_gc() -> Iterator[None]:
    """The garbage collector could destroy an older graph, which invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def detect_synchronization(device: torch.device) -> Iterator[list[str]]:
    """Once the block has ended, the list has a message for each time that it waited for the GPU.

    Such work must never be captured: CUDA invalidates the capture, and torch does not recover.
    """
    messages: list[str] = []
    with use_sync_debug_mode(device, "warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [text for w in caught if "called a synchronizing" in (text := str(w.message))]


@contextmanager
def use_sync_debug_mode(device: torch.device, mode: str) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "a prototype feature"
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
