"""Input that a running peer rejects. The tests create every client and server, on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import pytest
import torch

from flower_dsgdam.distributed.backends.grpc import frames
from flower_dsgdam.distributed.backends.grpc.backend import GrpcBackend, Timeouts
from flower_dsgdam.distributed.backends.grpc.connection_manager import MIN_RECEIVE_QUEUE_BYTES
from flower_dsgdam.distributed.backends.grpc.endpoints import SERVICE
from flower_dsgdam.distributed.backends.grpc.link import CHUNK_BYTES
from flower_dsgdam.distributed.backends.grpc.link_state import LinkStatus
from flower_dsgdam.distributed.backends.grpc.membership import PROTOCOL_VERSION
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Chunk, Handshake, Packet
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, make_authority, make_identity
from flower_dsgdam.distributed.compression import CompressedGossip
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group import MembershipChangedError, NonFiniteError
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.topology import make_topology
from flower_dsgdam.training.callbacks import Callback
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.support.peer_processes import wait_until
from tests.support.peers import make_endpoints, run_peer, run_peers
from tests.support.weights import is_bitwise_equal


def attempt_handshake(endpoint, credentials, name, config):
    """The error with which `endpoint` rejects a handshake."""
    options = [("grpc.ssl_target_name_override", endpoint.name), ("grpc.enable_http_proxy", 0)]
    if credentials is None:
        channel = grpc.insecure_channel(endpoint.bind_address, options[1:])
    else:
        channel = grpc.secure_channel(endpoint.bind_address, credentials, options)
    handshake = Handshake(protocol_version=PROTOCOL_VERSION, name=name, config=config)
    request = Packet(handshake=handshake).SerializeToString()
    with channel, pytest.raises(grpc.RpcError) as raised:
        next(channel.stream_stream(f"/{SERVICE}/Talk")(iter([request]), timeout=60))
    return raised.value


class BlockingCallback(Callback):
    """Blocks a peer at step 10 until `released` is set."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def on_step_end(self, step):
        if step == 10:
            self.reached.set()
            self.released.wait()


def test_unauthorized_clients_are_rejected_and_do_not_affect_training():
    options, authority = {"workers": 3, "topology": "line", "steps": 30}, make_authority("fleet")
    spec, blocker = resolve_run_spec(options), BlockingCallback()
    first, middle, last = make_endpoints(spec.topology, authority).values()
    untrusted = Credentials(
        make_identity(middle.name, make_authority("fleet")), authority.certificate
    )
    config = spec.get_handshake_config("test")
    with ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(run_peer, options, endpoint, [blocker])
            for endpoint in (first, middle, last)
        ]
        try:
            assert blocker.reached.wait(120)
            anonymous = grpc.ssl_channel_credentials(authority.certificate)
            for credentials in (None, anonymous, untrusted.make_channel_credentials()):
                assert (
                    attempt_handshake(first, credentials, middle.name, config).code()
                    == grpc.StatusCode.UNAVAILABLE
                )

            fleet_credentials = last.credentials.make_channel_credentials()
            for claimed_name in (last.name, middle.name):
                error = attempt_handshake(first, fleet_credentials, claimed_name, config)
                assert error.code() == grpc.StatusCode.PERMISSION_DENIED
                assert error.details() == "worker-2 is not a neighbor of worker-0"
            error = attempt_handshake(middle, fleet_credentials, first.name, config)
            assert error.code() == grpc.StatusCode.PERMISSION_DENIED
            assert "certificate's name is 'worker-2'" in error.details()

            error = attempt_handshake(
                middle, fleet_credentials, last.name, spec.get_handshake_config("another")
            )
            assert error.details() == "run is test on worker-1 but another on worker-2"
        finally:
            blocker.released.set()
    baseline = run_peers(**options)[0]
    for result in (future.result() for future in futures):
        assert (result.summary["status"], result.summary["regroups"]) == ("complete", 0)
        assert is_bitwise_equal(result.weights, baseline.weights)


def make_backends(timeouts):
    topology = make_topology("line", 2)
    return [
        GrpcBackend(endpoint, topology, {}, timeouts)
        for endpoint in make_endpoints(topology).values()
    ]


@contextmanager
def connect_pair(timeout=60):
    """The group of the peer under test, and that of a neighbor that the test controls."""
    backends = make_backends(Timeouts(timeout, 120))

    def join_group(backend):
        while True:
            with suppress(MembershipChangedError):
                return backend.join_group(0)

    with ThreadPoolExecutor(2) as pool:
        try:
            yield list(pool.map(join_group, backends))
        finally:
            list(pool.map(lambda backend: backend.shutdown(False), backends))


def send_packet(group, serialized):
    group._connections.send(group._generation, ["worker-0"], serialized, 0)


def make_chunk(generation, **overrides):
    fields = {
        "generation": generation,
        "frame_index": 1,
        "frame_bytes": 16,
        "data": bytes(16),
    } | overrides
    return Packet(chunk=Chunk(**fields)).SerializeToString()


def run_exchange(group, value=1.0, compress="none"):
    gossip = GroupGossip(group, Counters())
    gossip = CompressedGossip(gossip, compress) if compress != "none" else gossip
    return gossip.start(torch.full((1, 4), value), torch.empty(1, 4)).wait()


@pytest.mark.parametrize(
    ("overrides", "expected_detail"),
    [
        ({"data": bytes(4000)}, "oversized"),
        ({"frame_bytes": 2**60}, f"frame_bytes {2**60}, expected 16"),
        ({"data": bytes(12)}, "truncated"),
        ({"frame_bytes": 12, "data": bytes(12)}, "frame_bytes 12, expected 16"),
        ({"frame_index": 10**9}, "frame_index 1000000000, expected 1"),
        ({"data": np.full(4, np.nan, np.float32).tobytes()}, "not finite"),
    ],
)
def test_invalid_frame_closes_the_link_before_mixing(overrides, expected_detail, caplog):
    with connect_pair() as (local, remote):
        send_packet(remote, make_chunk(remote._generation, **overrides))
        with pytest.raises(MembershipChangedError):
            run_exchange(local)
        assert any(
            "link to worker-1" in line and expected_detail in line for line in caplog.messages
        )


def test_compressed_frame_with_non_finite_scale_is_rejected(caplog):
    with connect_pair() as (local, remote):
        send_packet(
            remote, make_chunk(remote._generation, frame_bytes=66, data=bytes(64) + b"\xff\xff")
        )
        with pytest.raises(MembershipChangedError):
            run_exchange(local, compress="int8")
        assert "not finite" in caplog.text


def test_packet_over_the_grpc_size_limit_closes_the_link():
    with connect_pair(timeout=2) as (local, remote):
        send_packet(remote, make_chunk(remote._generation, data=bytes(5 << 20)))
        with pytest.raises(MembershipChangedError):
            run_exchange(local)


def test_frame_of_another_generation_is_dropped():
    with connect_pair() as (local, remote):
        send_packet(
            remote, make_chunk(remote._generation ^ 1, data=np.full(4, 99, np.float32).tobytes())
        )
        remote.neighbor_exchange(torch.full((1, 4), 3.0), torch.empty(1, 4))
        assert run_exchange(local).tolist() == [[1.0] * 4]


@pytest.mark.parametrize("compress", ["none", "int4"])
def test_non_finite_value_is_never_sent(compress):
    with connect_pair() as (local, remote):
        with pytest.raises(NonFiniteError):
            run_exchange(remote, torch.nan, compress)
        link = remote._connections._membership.links["worker-0"]
        sent_frames = [
            Packet.FromString(serialized).chunk.frame_index
            for serialized in list(link.retransmit_queue)
        ]
        assert not any(sent_frames)
        assert not local._connections._membership.links["worker-1"].receive_queue


def test_full_receive_queue_applies_backpressure():
    peak_bytes = 0
    with connect_pair() as (local, remote):
        link, size = local._connections._membership.links["worker-1"], 4 * MIN_RECEIVE_QUEUE_BYTES
        for serialized in frames.split_frame(memoryview(bytes(size)), remote._generation, 1, 0):
            send_packet(remote, serialized)
        for _ in range(size // CHUNK_BYTES // 2):
            wait_until(lambda: link.receive_queue_bytes > MIN_RECEIVE_QUEUE_BYTES)
            peak_bytes = max(peak_bytes, link.receive_queue_bytes)
            local._connections.receive_chunk(local._generation, "worker-1")
        assert peak_bytes < MIN_RECEIVE_QUEUE_BYTES + 2 * CHUNK_BYTES


def make_backend_with_crashed_neighbor():
    survivor, crashed = make_backends(Timeouts(1e5, 120))
    wait_until(lambda: survivor.get_link_statuses()["worker-1"].status is LinkStatus.UP)
    crashed._connections._closed.set()
    crashed._server.stop(0).wait()
    with crashed._connections._lock:
        crashed._connections._membership.links["worker-0"].detach()
    return survivor


def test_status_reports_a_broken_stream_before_a_heartbeat_is_overdue():
    backend = make_backend_with_crashed_neighbor()
    wait_until(lambda: "silent" in backend._get_status()["links"]["worker-1"])
    backend.shutdown(False)


def test_shutdown_does_not_wait_for_an_exited_neighbor(monkeypatch):
    monkeypatch.setattr("flower_dsgdam.distributed.backends.grpc.backend.SHUTDOWN_TIMEOUT", 1e5)
    backend = make_backend_with_crashed_neighbor()
    thread = threading.Thread(target=backend.shutdown, args=[True], daemon=True)
    thread.start()
    thread.join(120)
    assert not thread.is_alive()
