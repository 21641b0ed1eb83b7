"""Peers over real gRPC, without faults: their results, startup and shutdown."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flower_dsgdam import InputError, simulate
from flower_dsgdam.distributed.backends.grpc.backend import GrpcBackend
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peers import make_endpoints, run_peer, run_peers
from tests.support.tcp_proxy import install_proxies
from tests.support.weights import compute_relative_error, is_bitwise_equal


def test_result_is_bitwise_identical_for_any_arrival_order():
    options = {"workers": 4, "topology": "complete", "steps": 40, "eval_every": 40}
    results = run_peers(**options)
    for seed in (1, 2):
        endpoints = make_endpoints(resolve_run_spec(options).topology)
        proxies = install_proxies(endpoints, jitter=0.005, seed=seed)
        with ThreadPoolExecutor(4) as pool:
            results += pool.map(lambda endpoint: run_peer(options, endpoint), endpoints.values())
        for proxy in proxies.values():
            proxy.close()
    assert all(is_bitwise_equal(result.weights, results[0].weights) for result in results)
    assert not is_bitwise_equal(run_peers(**options, seed=1)[0].weights, results[0].weights)


@pytest.mark.parametrize(
    "communication_options",
    [
        {"compress": "int8"},
        {"compress": "int4"},
        {"local_steps": 5},
        {"compress": "int4", "local_steps": 3},
        {"compress": "int8", "algorithm": "dream"},
    ],
    ids=str,
)
def test_compression_and_local_steps_match_the_simulator(communication_options):
    # In float32, a rounding difference can move a value to the next quantization level.
    options = {"workers": 4, "steps": 60, "eval_every": 60, "precision": "float64"}
    peer, simulated = (
        run_peers(**options, **communication_options)[0],
        simulate(**options, **communication_options),
    )
    baseline = simulate(**options, algorithm=communication_options.get("algorithm"))
    assert compute_relative_error(peer.weights, simulated.weights) < 1e-9
    assert compute_relative_error(peer.weights, baseline.weights) > 1e-6
    assert peer.summary["bytes_sent"] == simulated.summary["bytes_sent"]
    assert peer.summary["bytes_sent"] < baseline.summary["bytes_sent"] / 3


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"seed": 1}, "seed is [01] on worker-[01] but [01] on worker-[01]"),
        ({"algorithm": "dsgda"}, "algorithm is "),
        ({"eta": 0.25}, "eta is "),
        ({"compress": "int8"}, "compress is "),
    ],
)
def test_config_mismatch_error_names_the_key(overrides, expected_message):
    options = {"workers": 2, "steps": 10}
    endpoints = make_endpoints(resolve_run_spec(options).topology).values()
    with ThreadPoolExecutor(2) as pool:
        futures = list(map(pool.submit, [run_peer] * 2, (options, options | overrides), endpoints))
    for future in futures:
        with pytest.raises(InputError, match=f"different runs: {expected_message}"):
            future.result()


def test_peers_may_start_in_any_order_and_several_timeouts_apart():
    options = {"workers": 3, "topology": "line", "steps": 20, "peer_timeout": 2}
    first, middle, last = make_endpoints(resolve_run_spec(options).topology).values()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run_peer, options, endpoint) for endpoint in (last, middle)]
        with pytest.raises(TimeoutError):
            futures[0].result(2.5 * options["peer_timeout"])
        futures.append(pool.submit(run_peer, options, first))
    for summary in (future.result().summary for future in futures):
        assert (summary["status"], summary["regroups"]) == ("complete", 0)


def test_missing_peer_is_excluded_after_start_timeout():
    options = {"workers": 3, "steps": 20, "start_timeout": 4}
    *started, _ = make_endpoints(resolve_run_spec(options).topology).values()
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda endpoint: run_peer(options, endpoint), started):
            assert result.summary["lost_peers"] == ["worker-2"]
    isolated_summary = run_peer(options | {"start_timeout": 0.1}, started[0]).summary
    assert isolated_summary["status"] == "failed"
    assert "reached no neighbor within start-timeout" in isolated_summary["reason"]


def test_every_shutdown_notice_is_acknowledged(monkeypatch, caplog):
    """Without a shutdown timeout, a lost acknowledgment would block a peer forever."""
    monkeypatch.setattr("flower_dsgdam.distributed.backends.grpc.backend.SHUTDOWN_TIMEOUT", 1e5)
    shutdown, shutdowns = GrpcBackend.shutdown, threading.Semaphore(0)
    monkeypatch.setattr(
        GrpcBackend, "shutdown", lambda *args: (shutdown(*args), shutdowns.release())
    )
    options = {"workers": 4, "topology": "complete", "steps": 2, "peer_timeout": 1e5}
    for _ in range(5):
        for endpoint in make_endpoints(resolve_run_spec(options).topology).values():
            threading.Thread(target=run_peer, args=(options, endpoint), daemon=True).start()
        assert all(shutdowns.acquire(timeout=120) for _ in range(4))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
