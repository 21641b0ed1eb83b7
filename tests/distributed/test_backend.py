"""The rendezvous, link states and version check of `GrpcBackend`, on loopback."""

from contextlib import ExitStack

import grpc
import pytest

from flower_dsgdam import RunError
from flower_dsgdam.distributed.backends.grpc.backend import (
    ConfigMismatchError,
    GrpcBackend,
    PeerEndpoint,
    Timeouts,
)
from flower_dsgdam.distributed.backends.grpc.endpoints import (
    SERVICE,
    get_status,
    open_channel,
    start_server,
)
from flower_dsgdam.distributed.backends.grpc.link_state import LinkStatus
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, make_authority, make_identity
from flower_dsgdam.topology import make_topology
from tests.support.peer_processes import wait_until
from tests.support.peers import make_endpoints

PAIR = make_topology("line", 2)
VERSION_1_HANDSHAKE = b"\n\x0c\x08\x01\x12\x08worker-1"
"""`Packet(hello=Hello(protocol=1, name="worker-1"))`, as release 0.1.0 serializes it."""


@pytest.fixture
def endpoints():
    return list(make_endpoints(PAIR).values())


@pytest.fixture
def start_backend():
    with ExitStack() as stack:

        def start(endpoint, **config):
            backend = GrpcBackend(endpoint, PAIR, config, Timeouts(60, 120))
            stack.callback(backend.shutdown, False)
            return backend

        yield start


def wait_for_link_status(backend, status):
    wait_until(lambda: backend.get_link_statuses()["worker-1"].status is status, status.name)


def test_link_status_follows_the_neighbor_lifecycle(endpoints, start_backend):
    local = start_backend(endpoints[0])
    wait_for_link_status(local, LinkStatus.NOT_LISTENING)
    remote = start_backend(endpoints[1])
    wait_for_link_status(local, LinkStatus.UP)
    remote.shutdown(False)
    wait_until(lambda: local.get_link_statuses()["worker-1"].status is not LinkStatus.UP)


def test_link_status_reports_a_config_mismatch(endpoints, start_backend):
    local = start_backend(endpoints[0], seed="0")
    start_backend(endpoints[1], seed="1")
    wait_for_link_status(local, LinkStatus.CONFIG_MISMATCH)
    assert "seed" in local.get_link_statuses()["worker-1"].detail


def test_link_status_reports_an_untrusted_certificate(endpoints, start_backend):
    authority = make_authority("another fleet")
    credentials = Credentials(make_identity("worker-1", authority), authority.certificate)
    start_backend(PeerEndpoint("worker-1", endpoints[1].bind_address, {}, credentials))
    wait_for_link_status(start_backend(endpoints[0]), LinkStatus.UNTRUSTED)


def test_status_reply_keeps_its_documented_keys(endpoints, start_backend):
    local, _ = (start_backend(endpoint, seed="0") for endpoint in endpoints)
    wait_for_link_status(local, LinkStatus.UP)
    status = get_status(endpoints[0].bind_address, "worker-0", endpoints[1].credentials, 60)
    assert status == {"name": "worker-0", "terms": {"seed": "0"}, "links": {"worker-1": "up"}}


def test_mark_failed_accumulates_and_ends_the_rendezvous(endpoints, start_backend):
    backend = start_backend(endpoints[0])
    backend.mark_failed(["worker-1"])
    backend.mark_failed([])
    assert not backend.rendezvous_complete
    assert backend.join_group(0).topology.names == ("worker-0",)
    assert backend.rendezvous_complete


def test_cancel_rendezvous_fails_join_group(endpoints, start_backend):
    backend = start_backend(endpoints[0])
    backend.cancel_rendezvous()
    with pytest.raises(RunError, match="stopped"):
        backend.join_group(0)
    assert not backend.rendezvous_complete


def test_version_1_client_is_rejected_with_versions_and_remedy(endpoints, start_backend):
    backend = start_backend(endpoints[0])
    with (
        open_channel(endpoints[0].bind_address, "worker-0", endpoints[1].credentials) as channel,
        pytest.raises(grpc.RpcError) as rejection,
    ):
        next(channel.stream_stream(f"/{SERVICE}/Talk")(iter([VERSION_1_HANDSHAKE]), timeout=60))
    assert rejection.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    with pytest.raises(ConfigMismatchError) as local_error:
        backend.join_group(0)
    for message in (rejection.value.details(), str(local_error.value)):
        assert "protocol version is 2 on worker-0 but 1 on worker-1" in message
        assert "upgrade flower_dsgdam on worker-1" in message


def test_rejection_by_version_1_server_reports_versions_and_remedy(endpoints, start_backend):
    details = "protocol version is 1 on worker-1 but 2 on worker-0"

    def reject(packets, context):
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, details)

    server = start_server(endpoints[1].bind_address, endpoints[1].credentials, reject, dict)
    try:
        with pytest.raises(ConfigMismatchError, match=f"{details}.*same version of flower_dsgdam"):
            start_backend(endpoints[0]).join_group(0)
    finally:
        server.stop(None).wait()
