"""Fault tolerance of standalone `dsgdam peer` processes."""

import signal

import pytest

from flower_dsgdam import simulate
from tests.support.peer_processes import PeerCluster
from tests.support.peers import run_peers
from tests.support.polling import wait_until
from tests.support.weights import is_bitwise_equal

OPTIONS = {"workers": 3, "steps": 500, "eval_every": 100}


@pytest.fixture(scope="module")
def baseline_result():
    return run_peers(**OPTIONS)[0]


def assert_same_model(cluster, status, lost_peers=(), peers=None):
    peers = peers or cluster.indices
    assert cluster.wait_for_exit(*peers) == [0 if status == "complete" else 3] * len(peers)
    for peer in peers:
        summary = cluster.get_summary(peer)
        assert (summary["status"], summary["lost_peers"]) == (status, list(lost_peers))
        assert is_bitwise_equal(cluster.get_weights(peer), cluster.get_weights(peers[0]))
    return cluster.get_summary(peers[0])


def test_repeated_connection_resets_are_bitwise_identical(tmp_path, baseline_result):
    with PeerCluster(
        tmp_path, proxy_options={"reset_every": 100_000}, **OPTIONS, peer_timeout=60
    ) as cluster:
        cluster.start(*cluster.indices)
        assert assert_same_model(cluster, "complete")["regroups"] == 0
        assert is_bitwise_equal(cluster.get_weights(0), baseline_result.weights)
    assert sum(proxy.reset_count for proxy in cluster.proxies.values()) >= 20


def test_stop_and_restart_of_all_peers_is_bitwise_identical(tmp_path, throttle, baseline_result):
    with PeerCluster(tmp_path, **OPTIONS, **throttle.enable_from_step(130)) as cluster:
        cluster.start(*cluster.indices)
        cluster.wait_for_step(130, *cluster.indices)
        cluster.send_signal(signal.SIGTERM, 0, 1)
        cluster.send_signal(signal.SIGINT, 2)
        stopped_summary = assert_same_model(cluster, "partial")
        assert stopped_summary["stopped"]
        assert {cluster.get_summary(peer)["steps"] for peer in cluster.indices} == {
            stopped_summary["steps"]
        }

        throttle.release()
        cluster.start(*cluster.indices)
        summary = assert_same_model(cluster, "complete")
        assert is_bitwise_equal(cluster.get_weights(0), baseline_result.weights)
    for key in ("regroups", "gradients", "exchanges", "bytes_sent"):
        assert summary[key] == baseline_result.summary[key]


def test_killed_peers_resume_from_latest_valid_checkpoints(tmp_path, throttle, baseline_result):
    with PeerCluster(
        tmp_path, **OPTIONS, **throttle.enable_from_step(330), checkpoint_every=0
    ) as cluster:
        cluster.start(*cluster.indices)
        checkpoint_directories = [
            cluster.get_run_directory(peer).path / "checkpoints" for peer in cluster.indices
        ]
        cluster.wait_for_step(330, *cluster.indices)
        latest_checkpoints = [
            wait_until(lambda path=path: list(path.glob("0*-step-300.*")))[0]
            for path in checkpoint_directories
        ]
        cluster.kill(*cluster.indices)
        latest_checkpoints[0].write_bytes(latest_checkpoints[0].read_bytes()[:-100])

        throttle.release()
        cluster.start(*cluster.indices)
        summary = assert_same_model(cluster, "complete")
        assert "is corrupt; falling back to the previous one" in cluster.get_log(0)
        assert "Regrouped at step 300: 3 workers." in cluster.get_log(0)
    assert summary["test_auc"] == pytest.approx(baseline_result.summary["test_auc"], abs=0.002)


def test_suspended_peer_is_dropped_and_rejoins(tmp_path, throttle):
    with PeerCluster(
        tmp_path, **OPTIONS, **throttle.enable_from_step(50), peer_timeout=3
    ) as cluster:
        cluster.start(*cluster.indices)
        cluster.wait_for_step(50, *cluster.indices)
        cluster.send_signal(signal.SIGSTOP, 1)
        cluster.wait_for_log(0, "2 workers, without worker-1")
        assert "worker-1 failed: no heartbeat within peer-timeout = 3 s" in cluster.get_log(0)
        log_offset = len(cluster.get_log(0))
        cluster.send_signal(signal.SIGCONT, 1)
        cluster.wait_for_log(0, ": 3 workers.", log_offset)
        throttle.release()
        assert_same_model(cluster, "complete")


def test_each_network_partition_reports_its_lost_peers(tmp_path, throttle):
    options = (
        OPTIONS | {"workers": 4, "steps": 300, "peer_timeout": 3} | throttle.enable_from_step(50)
    )
    with PeerCluster(tmp_path, proxy_options={}, **options) as cluster:
        cluster.start(*cluster.indices)
        cluster.wait_for_step(50, *cluster.indices)
        for proxy in (*cluster.get_link_proxies(1, 2), *cluster.get_link_proxies(3, 0)):
            proxy.block()
        throttle.release()
        assert_same_model(cluster, "partial", cluster.names[2:], peers=[0, 1])
        assert_same_model(cluster, "partial", cluster.names[:2], peers=[2, 3])


def test_run_completes_with_permanently_blocked_link(tmp_path, throttle):
    options = OPTIONS | {"batch_size": "full", "peer_timeout": 3}
    with PeerCluster(
        tmp_path, proxy_options={}, **options, **throttle.enable_from_step(50)
    ) as cluster:
        cluster.start(*cluster.indices)
        cluster.wait_for_step(50, *cluster.indices)
        for proxy in cluster.get_link_proxies(0, 1):
            proxy.block()
        throttle.release()
        summary = assert_same_model(cluster, "complete")
    simulated = simulate(**options, faults=[{"down": [0, 1], "at": 50}]).summary
    assert summary["regroups"] >= simulated["regroups"] == 1
    assert summary["test_auc"] == pytest.approx(simulated["test_auc"], abs=0.002)


def test_stopped_peer_leaves_without_timeout_and_rejoins(tmp_path, throttle):
    with PeerCluster(
        tmp_path, **OPTIONS, **throttle.enable_from_step(50), peer_timeout=1000
    ) as cluster:
        cluster.start(*cluster.indices)
        cluster.wait_for_step(50, *cluster.indices)
        cluster.send_signal(signal.SIGTERM, 0)
        assert cluster.wait_for_exit(0) == [3]
        cluster.wait_for_log(1, "2 workers, without worker-0")
        cluster.start(0)
        cluster.wait_for_log(1, ": 3 workers.")
        throttle.release()
        assert_same_model(cluster, "complete")
