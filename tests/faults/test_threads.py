"""Faults injected at an exact point, into peers that are threads over real gRPC."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import pytest
import torch

from flower_dsgdam import simulate
from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.smoothed2_dsgdam import Smoothed2Dsgdam
from flower_dsgdam.distributed.backends.grpc.group import GrpcGroup
from flower_dsgdam.distributed.reduction import ReductionPayload
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.storage import checkpoints
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peers import make_endpoints, run_peer, run_peers
from tests.support.tcp_proxy import install_proxies
from tests.support.weights import compute_relative_error, is_bitwise_equal

QUADRATIC_OPTIONS = {
    "problem": "quadratic",
    "skew": 1.0,
    "condition": 1.0,
    "batch_size": "full",
    "workers": 3,
}
DECENTRALIZED_METHODS = [name for name, method in METHODS.items() if not method.max_workers]


class InjectedCrash(Exception):
    pass


class StepHook(Callback):
    """Calls `action` after `step`."""

    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step_end(self, step):
        if step == self._step:
            self._action()


def raise_crash():
    raise InjectedCrash


def run_with_callbacks(options, callbacks, endpoints=None):
    """Returns a completed future for each peer. `callbacks` maps peer indices to lists."""
    endpoints = endpoints or make_endpoints(resolve_run_spec(options).topology)
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return [
            pool.submit(run_peer, options, endpoint, callbacks.get(index, ()))
            for index, endpoint in enumerate(endpoints.values())
        ]


@pytest.mark.parametrize(
    "options",
    [
        *({"algorithm": name} for name in DECENTRALIZED_METHODS),
        {"compress": "int8"},
        {"compress": "int4", "local_steps": 2},
    ],
    ids=str,
)
def test_survivors_match_run_without_failed_peer(options):
    options = QUADRATIC_OPTIONS | options | {"steps": 200, "eval_every": 200}
    *survivors, failed = run_with_callbacks(options, {2: [StepHook(20, raise_crash)]})
    assert isinstance(failed.exception(), InjectedCrash)
    simulated = simulate(**options, faults=[{"down": [2], "at": 20}])
    expected = simulate(**options, faults=[{"down": [2], "at": 0}])
    assert compute_relative_error(simulate(**options).weights, expected.weights) > 0.1
    assert compute_relative_error(simulated.weights, expected.weights) < 0.01
    for result in (future.result() for future in survivors):
        assert (result.summary["status"], result.summary["lost_peers"]) == ("partial", ["worker-2"])
        assert compute_relative_error(result.weights, expected.weights) < 0.01


@pytest.mark.parametrize("failing_peer", ["worker-0", "worker-2"])
def test_peer_may_fail_during_first_or_last_synchronization(monkeypatch, failing_peer):
    """The reduction tree's root, or a leaf, fails at every second reduction in turn."""
    reduce_payload, options = GrpcGroup._reduce_payload, {"workers": 3, "steps": 1}
    for crash_index in count(step=2):
        call_counter = count()

        def reduce_or_crash(group, payload, crash_index=crash_index, call_counter=call_counter):
            if group.local_workers == (failing_peer,) and next(call_counter) == crash_index:
                raise InjectedCrash
            return reduce_payload(group, payload)

        monkeypatch.setattr(GrpcGroup, "_reduce_payload", reduce_or_crash)
        results = [
            future.result() for future in run_with_callbacks(options, {}) if not future.exception()
        ]
        if len(results) == 3:
            break
        assert [result.summary["lost_peers"] for result in results] == [[failing_peer]] * 2, (
            crash_index
        )
        assert is_bitwise_equal(results[0].weights, results[1].weights)
    assert crash_index > 15


def test_step_longer_than_peer_timeout_causes_no_regroup():
    options = {"workers": 3, "steps": 20, "peer_timeout": 2}

    def busy_wait():
        """The heartbeat thread must compete with this loop for the GIL."""
        deadline = time.monotonic() + 3 * options["peer_timeout"]
        while time.monotonic() < deadline:
            pass

    for summary in (
        future.result().summary
        for future in run_with_callbacks(options, {1: [StepHook(10, busy_wait)]})
    ):
        assert (summary["status"], summary["regroups"]) == ("complete", 0)


def test_isolated_peer_waits_and_rejoins():
    options = {"workers": 3, "steps": 300, "eval_every": 300, "peer_timeout": 3}
    endpoints, rejoined = make_endpoints(resolve_run_spec(options).topology), threading.Event()
    proxies = install_proxies(endpoints)
    isolating_proxies = [proxy for edge, proxy in proxies.items() if "worker-2" in edge]

    def block_links():
        for proxy in isolating_proxies:
            proxy.block()

    class UnblockLinks(Callback):
        """Unblocks the links after the other two peers regroup, and throttles until the rejoin."""

        def on_step_end(self, step):
            if step == 50:
                for proxy in isolating_proxies:
                    proxy.unblock()
            if step >= 50:
                rejoined.wait(0.5)

    futures = run_with_callbacks(
        options,
        {0: [UnblockLinks()], 2: [StepHook(10, block_links), StepHook(60, rejoined.set)]},
        endpoints,
    )
    for proxy in proxies.values():
        proxy.close()
    for summary in (future.result().summary for future in futures):
        assert summary["status"] == "complete"
        assert summary["regroups"] >= 2


def test_peers_finish_alone_when_links_never_deliver_frame():
    options = {"workers": 3, "steps": 5, "peer_timeout": 0.5, "start_timeout": 60}
    endpoints = make_endpoints(resolve_run_spec(options).topology)
    proxies = install_proxies(endpoints, reset_every=30_000)  # Smaller than a score histogram.
    futures = run_with_callbacks(options, {}, endpoints)
    for proxy in proxies.values():
        proxy.close()
    assert [future.result().summary["status"] for future in futures] == ["partial"] * 3


def inject_nan_once(affected_workers):
    """A method that injects NaN into worker 1 at step 150, and records the affected workers."""

    @dataclass(frozen=True, kw_only=True)
    class NanInjectingMethod(Smoothed2Dsgdam):
        def step(self, state, step, oracle, gossip):
            if step == 150 and oracle.sampler.worker_indices == [1] and not affected_workers:
                state.u.fill_(torch.nan)
            super().step(state, step, oracle, gossip)
            if not state.communicated.isfinite().all():
                affected_workers.update(
                    f"worker-{index}" for index in oracle.sampler.worker_indices
                )

    return NanInjectingMethod


def test_nan_stays_on_one_peer_and_all_roll_back():
    options, affected_workers = QUADRATIC_OPTIONS | {"steps": 300, "eval_every": 50}, set()
    first, *others = run_peers(**options, algorithm=inject_nan_once(affected_workers))
    assert affected_workers == {"worker-1"}
    assert first.summary["status"] == "complete"
    assert "rolled back to step 100 and halved" in first.summary["remarks"][-1]
    assert first.summary["distance"] < 0.01
    assert [record["step"] for record in first.metrics] == list(range(0, 301, 50))
    assert all(is_bitwise_equal(first.weights, result.weights) for result in others)


def test_nan_with_explicit_step_size_fails_every_peer():
    options = QUADRATIC_OPTIONS | {"steps": 300, "eval_every": 50, "step_size": 0.05}
    for result in run_peers(**options, algorithm=inject_nan_once(set())):
        assert result.summary["status"] == "failed"
        assert "diverged by step 15" in result.summary["reason"]
        assert result.metrics[-1]["step"] == 150


def test_stop_at_last_step_leaves_run_complete():
    options = {"workers": 3, "steps": 5}
    spec = resolve_run_spec(options)
    first, *others = make_endpoints(spec.topology).values()
    stop_hook = StepHook(5, lambda: peer.trainer.stop_requested.set())
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_peer, options, endpoint) for endpoint in others]
        with Peer(spec, spec.load_dataset([first.name]), first, "test", [stop_hook]) as peer:
            assert peer.run().summary.status == "complete"
    assert [future.result().summary["status"] for future in futures] == ["complete"] * 2


def test_checkpoint_stalls_are_bounded_with_unequal_write_times(monkeypatch, tmp_path):
    """On fake clocks, a step takes 1 s, and the three peers' writes take 0.3, 0.4 and 0.5 s."""
    options = QUADRATIC_OPTIONS | {"steps": 60, "eval_every": 1}
    write, stall_seconds = TensorFile.write, {}
    clock = threading.local()

    class AdvanceClock(Callback):
        def on_step_end(self, step):
            clock.now += 1

    def write_with_delay(tensor_file, path, file_type):
        step = tensor_file.metadata["standing"]["step"]
        stall_seconds[step] = max(stall_seconds.get(step, 0), clock.write_seconds)
        clock.now += clock.write_seconds
        write(tensor_file, path, file_type)

    def run_with_clock(endpoint, write_seconds):
        clock.now, clock.write_seconds = 0, write_seconds
        manager = checkpoints.CheckpointManager(tmp_path / endpoint.name, 1)
        return run_peer(options, endpoint, [AdvanceClock()], manager).summary["status"]

    monkeypatch.setattr(checkpoints, "MAX_ASYNC_BYTES", 0)
    monkeypatch.setattr(checkpoints, "monotonic", lambda: clock.now)
    monkeypatch.setattr(TensorFile, "write", write_with_delay)
    endpoints = make_endpoints(resolve_run_spec(options).topology).values()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(run_with_clock, endpoints, (0.3, 0.4, 0.5))) == {"complete"}
    del stall_seconds[60]
    assert 0.03 < sum(stall_seconds.values()) / 60 <= 0.05


@pytest.mark.parametrize("field", ["global_state", "worker-2"])
@pytest.mark.parametrize("malformed", [[1], {"worker-2": {"format": "tensors"}}], ids=str)
def test_malformed_gathered_object_fails_run(monkeypatch, field, malformed):
    reduce_payload = GrpcGroup._reduce_payload

    def reduce_malformed(group, payload):
        if field in (payload.objects.get("2") or ()):
            payload = ReductionPayload(objects={"2": malformed})
        return reduce_payload(group, payload)

    monkeypatch.setattr(GrpcGroup, "_reduce_payload", reduce_malformed)
    for future in run_with_callbacks(QUADRATIC_OPTIONS | {"steps": 5}, {}):
        summary = future.result().summary
        assert summary["status"] == "failed"
        assert "synchronization message cannot be parsed" in summary["reason"]
