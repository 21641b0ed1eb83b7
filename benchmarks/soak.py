"""Peer processes under random faults: checks the final AUC, and that memory does not grow.

Run it as `python -m benchmarks.soak [STEPS FAULTS]`. The ring has 3 peers, the minimum that stays
connected after a link fails. Peer 0 is never restarted, so that a memory leak would accumulate.
"""

import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.timing import BenchmarkResult, make_overhead_result, print_results, read_memory_mb
from flower_dsgdam import simulate
from tests.support.peer_processes import PeerCluster
from tests.support.polling import wait_until
from tests.support.throttling import Throttle

PEER_TIMEOUT = 2.0
OPTIONS = {"workers": 3, "partition": "label", "eval_every": 1000, "checkpoint_every": 1}


def kill_peer(cluster: PeerCluster, random: Random, seconds: float) -> None:
    cluster.kill(peer := random.choice(cluster.indices[1:]))
    time.sleep(seconds)
    cluster.start(peer)


def stop_peer(cluster: PeerCluster, random: Random, seconds: float) -> None:
    cluster.send_signal(signal.SIGTERM, peer := random.choice(cluster.indices[1:]))
    cluster.wait_for_exit(peer)
    time.sleep(seconds)
    cluster.start(peer)


def suspend_peer(cluster: PeerCluster, random: Random, seconds: float) -> None:
    cluster.send_signal(signal.SIGSTOP, peer := random.choice(cluster.indices))
    time.sleep(seconds)
    cluster.send_signal(signal.SIGCONT, peer)


def block_links(cluster: PeerCluster, random: Random, seconds: float) -> None:
    """Block one or both of a peer's links."""
    peer, *neighbors = random.sample(cluster.indices, random.choice([2, 3]))
    proxies = [
        proxy for neighbor in neighbors for proxy in cluster.get_link_proxies(peer, neighbor)
    ]
    for proxy in proxies:
        proxy.block()
    time.sleep(seconds)
    for proxy in proxies:
        proxy.unblock()


def reset_connections(cluster: PeerCluster, random: Random, seconds: float) -> None:
    for _ in range(5):
        for proxy in cluster.proxies.values():
            proxy.reset()
        time.sleep(seconds / 5)


FAULTS = (kill_peer, stop_peer, suspend_peer, block_links, reset_connections)


def has_recovered(cluster: PeerCluster, step: int) -> bool:
    """Whether every peer has reached `step` and has a link that is up."""
    statuses = map(cluster.get_status, cluster.indices)
    return all(
        status and status["step"] >= step and "up" in status["links"].values()
        for status in statuses
    )


def run_with_faults(
    directory: Path, steps: int, fault_count: int
) -> tuple[dict, list[float], Counter]:
    """Peer 0's summary, its memory in MB before each fault, and the fault counts by type."""
    random, throttle = Random(0), Throttle(directory / "throttle")
    memory_samples, fault_counts = [], Counter()
    # The run is throttled at each fault step until it has recovered, so it cannot end early.
    fault_steps = [steps * index // (fault_count + 2) for index in range(1, fault_count + 2)]
    options = OPTIONS | {"steps": steps, "peer_timeout": PEER_TIMEOUT}
    options |= throttle.enable_from_step(fault_steps[0])
    with PeerCluster(directory, proxy_options={}, **options) as cluster:
        cluster.start(*cluster.indices)
        for fault_step, next_fault_step in zip(fault_steps, [*fault_steps[1:], None], strict=True):
            wait_until(
                partial(has_recovered, cluster, fault_step), f"step {fault_step}", poll_interval=0.5
            )
            memory_samples.append(read_memory_mb("VmRSS", cluster.processes[0].pid))
            if next_fault_step:
                throttle.enable_from_step(next_fault_step)
                inject_fault = random.choice(FAULTS)
                fault_counts[inject_fault.__name__] += 1
                print(
                    f"step {fault_step}: {memory_samples[-1]:.1f} MB, {inject_fault.__name__}",
                    file=sys.stderr,
                )
                inject_fault(cluster, random, random.uniform(0, 3 * PEER_TIMEOUT))
        throttle.release()
        exit_codes = cluster.wait_for_exit(*cluster.indices)
        if exit_codes != [0] * len(cluster.indices):
            raise RuntimeError(f"The peers exited with codes {exit_codes}:\n{cluster.get_log(0)}")
        return cluster.get_summary(0), memory_samples, fault_counts


def run_benchmark(steps: int = 100_000, fault_count: int = 50) -> Iterator[BenchmarkResult]:
    with TemporaryDirectory() as directory:
        summary, memory_samples, fault_counts = run_with_faults(Path(directory), steps, fault_count)
    print(f"{dict(fault_counts)}; {summary['regroups']} regroups", file=sys.stderr)
    quarter_size = max(1, len(memory_samples) // 4)
    second_quarter = median(memory_samples[quarter_size : 2 * quarter_size])
    last_quarter = median(memory_samples[-quarter_size:])
    baseline_auc = simulate(**OPTIONS, steps=steps).summary["test_auc"]
    auc, prefix = summary["test_auc"], f"{fault_count} faults in {steps:,} steps"
    label = f"{prefix}: AUC gap to a fault-free run ({auc:.5f}, {baseline_auc:.5f}), against 0.002"
    yield make_overhead_result(label, abs(auc - baseline_auc), 0.002, "AUC", 1)
    label = "a peer's memory in the last quarter, against the second"
    yield make_overhead_result(label, last_quarter, second_quarter, "MB")


if __name__ == "__main__":
    print_results(run_benchmark(*map(int, sys.argv[1:])))
