"""The effect of overlap, compression and local steps on slow links. It uses the built-in a9a."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from time import perf_counter
from typing import Any

import torch
from torch import nn

from benchmarks.proxy import SlowLinkProxy
from benchmarks.timing import (
    BenchmarkResult,
    make_overhead_result,
    make_repeat,
    make_speedup_result,
    print_results,
    time_interleaved,
)
from flower_dsgdam import simulate
from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.gossip import IdentityGossip
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peers import make_endpoints, run_peer

A9A_OPTIONS = {"data": "a9a", "test": "a9a.t"}
TARGET_AUC = 0.895


def make_mlp_options() -> dict[str, Any]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    data = torch.randn(10_000, 256), torch.arange(10_000) % 2
    return {"model": model, "data": data, "workers": 2, "batch_size": 8192}


def run_endpoint(endpoint: PeerEndpoint) -> list[float]:
    """Milliseconds for a step, for its gradients alone, and for its transfer alone."""
    torch.set_num_threads(1)
    spec, proxy = resolve_run_spec(make_mlp_options()), SlowLinkProxy()
    dataset = spec.load_dataset([endpoint.name])
    with Peer(spec, dataset, proxy.wrap_endpoint(endpoint), "benchmark") as peer:
        executor = peer.trainer.setup().executor
        frame, out = executor.state.communicated, executor.state.mixing_delta.clone()
        local_step = make_repeat(
            lambda: executor.method.step(executor.state, 0, executor.oracle, IdentityGossip())
        )
        gossip = GroupGossip(executor.group, Counters())
        transfer = make_repeat(lambda: gossip.start(frame, out).wait())
        (gradient_ms,) = time_interleaved([local_step], [10], round_count=3)
        proxy.bytes_per_second = frame.nbytes / gradient_ms * 1000
        return time_interleaved([executor.run_steps, local_step, transfer], [20] * 3, round_count=5)


def measure_overlap() -> BenchmarkResult:
    endpoints = make_endpoints(resolve_run_spec(make_mlp_options()).topology).values()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        (step, gradients, transfer), _ = pool.map(run_endpoint, endpoints)
    label = (
        f"a step, against the longer of gradients ({gradients:.0f}) and transfer ({transfer:.0f})"
    )
    return make_overhead_result(label, step, max(gradients, transfer), "ms", 1.2)


def measure_compression() -> Iterator[BenchmarkResult]:
    baseline = simulate(**A9A_OPTIONS).summary
    for compress in ("int8", "int4"):
        measured = simulate(**A9A_OPTIONS, compress=compress).summary
        auc, baseline_auc = measured["test_auc"], baseline["test_auc"]
        label = f"a9a with {compress} (AUC {auc:.4f}, against {baseline_auc:.4f})"
        yield make_speedup_result(
            label, measured["bytes_sent"] / 1e6, baseline["bytes_sent"] / 1e6, "MB sent"
        )


class TimingCallback(Callback):
    """Records the times of the first evaluation and the last step."""

    start_time = end_time = 0.0

    def on_step_end(self, step: int) -> None:
        self.end_time = perf_counter()

    def on_evaluation(self, record: MetricsRecord) -> None:
        self.start_time = self.start_time or perf_counter()


def measure_time_to_target(local_steps: int) -> tuple[float, float]:
    """The seconds of the steps and of the entire run. A simulation determines the step count."""
    options = A9A_OPTIONS | {"local_steps": local_steps, "workers": 6}
    records = simulate(**options, steps=200, eval_every=10).metrics
    steps = next(record["step"] for record in records if record["test_auc"] >= TARGET_AUC)
    options |= {"steps": steps, "eval_every": steps}

    proxy, start_time = SlowLinkProxy(delay=0.1), perf_counter()
    endpoints = map(
        proxy.wrap_endpoint, make_endpoints(resolve_run_spec(options).topology).values()
    )
    callback_lists = [[TimingCallback()] for _ in range(options["workers"])]
    with ThreadPoolExecutor(len(callback_lists)) as pool:
        result, *_ = pool.map(run_peer, [options] * len(callback_lists), endpoints, callback_lists)
    assert result.summary["test_auc"] >= TARGET_AUC
    last_start_time = max(callback.start_time for (callback,) in callback_lists)
    last_end_time = max(callback.end_time for (callback,) in callback_lists)
    return last_end_time - last_start_time, perf_counter() - start_time


def measure_local_steps() -> Iterator[BenchmarkResult]:
    (measured, measured_total), (baseline, baseline_total) = map(measure_time_to_target, (10, 1))
    label = f"a9a to AUC {TARGET_AUC} over links of 100 ms, 10 local steps against one"
    yield make_speedup_result(label, measured, baseline, "s", 5)
    label = "the same, with loading, synchronization and evaluation"
    yield make_speedup_result(label, measured_total, baseline_total, "s")


def run_benchmark() -> list[BenchmarkResult]:
    return [measure_overlap(), *measure_compression(), *measure_local_steps()]


if __name__ == "__main__":
    print_results(run_benchmark())
