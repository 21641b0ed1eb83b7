"""The cost of a simulator step on a CUDA GPU. Without one, it prints nothing."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.networks import FEATURE_COUNT, CustomAuc, WorkerLoop
from benchmarks.simulator import make_random_dataset
from benchmarks.timing import (
    BenchmarkResult,
    Repeat,
    make_overhead_result,
    make_repeat,
    make_speedup_result,
    print_results,
    time_interleaved,
)
from flower_dsgdam.models.builtin import build_model
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.cuda_graph import CudaGraph
from flower_dsgdam.training.executor import StepExecutor
from flower_dsgdam.training.run_spec import resolve_run_spec

GPU = torch.device("cuda", 0)
BATCH_SIZE = 32
UNIT = "ms/step"


def synchronize_after(repeat: Repeat) -> Repeat:
    return lambda count: (repeat(count), torch.cuda.synchronize())


def make_executor(**options: Any) -> StepExecutor:
    spec = resolve_run_spec({"device": "cuda"} | options)
    executor = build_simulation_trainer(spec).setup().executor
    executor.run_steps(3)  # Warm-up, capture and verification.
    if executor.warnings:
        raise RuntimeError(executor.warnings[0])
    return executor


def make_image_options(model: str, worker_count: int) -> dict[str, Any]:
    data = torch.randn(16_384, 3, 32, 32), torch.arange(16_384) % 10
    options = {"problem": "fair", "model": model, "data": data}
    return options | {"workers": worker_count, "batch_size": BATCH_SIZE}


def make_worker_loop(executor: StepExecutor, options: dict[str, Any]) -> Repeat:
    data = tuple(tensor.to(GPU) for tensor in options["data"])
    loop = WorkerLoop(executor.oracle.module.problem, data, options["workers"], BATCH_SIZE)
    return synchronize_after(loop.run_steps)


def capture_bare_gradients(model: nn.Module, worker_count: int, parallel: bool) -> Repeat:
    """A step's two gradients for each worker, with no batches, accumulation, update or mixing."""
    images = torch.randn(BATCH_SIZE, 3, 32, 32, device=GPU)
    labels = torch.arange(BATCH_SIZE, device=GPU) % 10

    def compute_gradients(replica: nn.Module) -> list[tuple[Tensor, ...]]:
        parameters = list(replica.parameters())
        losses = (cross_entropy(replica(images), labels) for _ in range(2))
        return [torch.autograd.grad(loss, parameters) for loss in losses]

    tasks: list[Callable[[], Any]] = [
        partial(compute_gradients, deepcopy(model).to(GPU)) for _ in range(worker_count)
    ]
    tasks[0]()
    graph = CudaGraph(GPU, 0)
    graph.capture(lambda: graph.run_parallel(tasks) if parallel else [task() for task in tasks])
    # The tasks own the tensors that the graph reads.
    return synchronize_after(make_repeat(lambda tasks=tasks: graph.replay([])))


def measure_resnet() -> Iterator[BenchmarkResult]:
    options, name = make_image_options("resnet18", 8), "GPU: ResNet-18, K = 8, batch 32"
    executor, model = make_executor(**options), build_model("resnet18", (3, 32, 32), 10)
    sides = [
        executor.run_steps,
        make_executor(**options, precision="bfloat16").run_steps,
        make_worker_loop(executor, options),
        capture_bare_gradients(model, 8, parallel=False),
        capture_bare_gradients(model, 8, parallel=True),
    ]
    step, bfloat16, loop, serial, parallel = time_interleaved(
        sides, [10, 10, 2, 5, 10], round_count=5
    )
    yield make_speedup_result(f"{name}, against an eager per-worker loop", step, loop, UNIT, 4)
    for schedule, bare in (("one stream", serial), ("8 streams", parallel)):
        comparison = f"{name}, against its bare gradients captured on {schedule}"
        yield make_overhead_result(comparison, step, bare, UNIT, 1.25)
    yield make_speedup_result(f"{name}, bfloat16 against float32", bfloat16, step, UNIT)


def measure_cnn() -> Iterator[BenchmarkResult]:
    options, name = make_image_options("cnn", 256), "GPU: the small CNN, K = 256, batch 32"
    executor = make_executor(**options)
    sides = [
        executor.run_steps,
        make_executor(**options, precision="bfloat16").run_steps,
        make_worker_loop(executor, options),
    ]
    step, bfloat16, loop = time_interleaved(sides, [5, 5, 1], round_count=3)
    yield make_speedup_result(f"{name}, against an eager per-worker loop", step, loop, UNIT, 30)
    yield make_speedup_result(f"{name}, bfloat16 against float32", bfloat16, step, UNIT)


def measure_linear_auc() -> Iterator[BenchmarkResult]:
    data, name = make_random_dataset(), "GPU: linear AUC, K = 10, batch 100"
    problem = CustomAuc(nn.Linear(FEATURE_COUNT, 1), 0.24)
    loop = WorkerLoop(problem, tuple(tensor.to(GPU) for tensor in data), 10, 100)
    sides = [
        make_executor(data=data).run_steps,
        make_executor(data=data, device="cpu").run_steps,
        synchronize_after(loop.run_steps),
    ]
    step, cpu, loop_time = time_interleaved(sides, [1000, 1000, 10], round_count=5)
    yield make_speedup_result(
        f"{name}, against an eager per-worker loop", step, loop_time, UNIT, 30
    )
    yield make_speedup_result(f"{name}, against the host's CPU", step, cpu, UNIT, 1)


def run_benchmark() -> Iterator[BenchmarkResult]:
    if torch.cuda.is_available():
        os.environ["DSGDAM_CUDA_GRAPHS"] = "1"
        torch.manual_seed(0)
        yield from measure_linear_auc()
        yield from measure_resnet()
        yield from measure_cnn()


if __name__ == "__main__":
    print_results(run_benchmark())
