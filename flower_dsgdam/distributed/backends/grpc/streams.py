"""The gRPC streams of a peer: the server side, and a reconnect loop for each neighbor."""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from flower_dsgdam.distributed.backends.grpc.connection_manager import (
    ConnectionManager,
    PendingHandshake,
    parse_packet,
)
from flower_dsgdam.distributed.backends.grpc.endpoints import (
    SERVICE,
    classify_rpc_error,
    open_channel,
    start_server,
)
from flower_dsgdam.distributed.backends.grpc.link_state import LinkStatus
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Packet
from flower_dsgdam.distributed.backends.grpc.tls import Credentials

log = logging.getLogger(__name__)

MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.02, 1.0
"""Seconds between connection attempts."""
CLOSE_GRACE_PERIOD = 1.0


class GrpcSendStream:
    """The sending side of a gRPC stream. gRPC iterates over it."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self.put = self._queue.put
        self.cancel: Callable[[], object] = lambda: None
        self._closed = False

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._queue.get, None)

    def close(self) -> None:
        """End after the queued packets. A blocked stream is canceled after a grace period."""
        if not self._closed:
            self._closed = True
            self._queue.put(None)
            _start_timer(CLOSE_GRACE_PERIOD, self.cancel)


def start_peer_server(
    connections: ConnectionManager,
    bind_address: str,
    credentials: Credentials,
    status_provider: Callable[[], dict[str, Any]],
) -> grpc.Server:
    """Start a server for neighbors' streams, status requests and health checks."""

    def handle_stream(packets: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        return iter(_accept_stream(connections, packets, context))

    max_calls = 4 * len(connections.neighbors) + 16
    return start_server(bind_address, credentials, handle_stream, status_provider, max_calls)


def _accept_stream(
    connections: ConnectionManager, packets: Iterator[bytes], context: grpc.ServicerContext
) -> GrpcSendStream:
    client_name = next((name.decode() for name in context.peer_identities() or ()), "")
    if client_name not in connections.neighbors:
        _reject_client(context, f"{client_name} is not a neighbor of {connections.name}")
    handshake_timer = _start_timer(connections.timeout, context.cancel)
    request = parse_packet(next(packets, b"")).handshake
    handshake_timer.cancel()
    if request.name != client_name:
        _reject_client(
            context,
            f"the handshake's name is {request.name[:80]!r}, "
            f"but the certificate's name is {client_name!r}",
        )
    if mismatch := connections.find_config_mismatch(request):
        connections.record_config_mismatch(client_name, mismatch)
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)

    stream = GrpcSendStream()
    stream.cancel = context.cancel
    if not connections.accept_handshake(request, stream):
        stream.close()
    arguments = (connections, client_name, stream, packets)
    threading.Thread(target=_receive_packets, args=arguments, daemon=True).start()
    return stream


def _reject_client(context: grpc.ServicerContext, reason: str) -> None:
    log.warning("Rejected a connection: %s.", reason)
    context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)


def _receive_packets(
    connections: ConnectionManager, neighbor: str, stream: GrpcSendStream, packets: Iterator[bytes]
) -> None:
    with suppress(grpc.RpcError):
        connections.run_receive_loop(neighbor, stream, packets)


def run_reconnect_loop(
    connections: ConnectionManager, neighbor: str, address: str, credentials: Credentials
) -> None:
    """Connect whenever the link has no stream, until shutdown."""
    # The endpoint with the larger name waits longer, so that simultaneous opens are rare.
    delay = initial_delay = MIN_RETRY_DELAY if connections.name < neighbor else MAX_RETRY_DELAY
    while not connections.wait_for_shutdown(
        min(delay, connections.timeout / 4) * random.uniform(0.5, 1)
    ):
        if connections.wait_for_stream_end(neighbor):
            delay = initial_delay
        elif handshake := connections.start_handshake(neighbor):
            with open_channel(address, neighbor, credentials) as channel:
                attached = _run_client_stream(connections, neighbor, channel, handshake)
            delay = initial_delay if attached else min(1.5 * delay, MAX_RETRY_DELAY)


def _run_client_stream(
    connections: ConnectionManager,
    neighbor: str,
    channel: grpc.Channel,
    handshake: PendingHandshake,
) -> bool:
    """Open a stream and receive from it until it ends. Returns whether it was attached."""
    stream = GrpcSendStream()
    stream.put(Packet(handshake=handshake.request).SerializeToString())
    stub: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Talk")
    call = stub(iter(stream))
    stream.cancel = call.cancel
    handshake_timer = _start_timer(max(connections.timeout / 2, 2.0), call.cancel)
    try:
        reply = parse_packet(next(call, b"")).handshake
        handshake_timer.cancel()
        if reply.name != neighbor or connections.find_config_mismatch(reply):
            return False
        attached = connections.confirm_handshake(reply, stream, handshake.link_version)
        if attached:
            _receive_packets(connections, neighbor, stream, call)
        return attached
    except grpc.RpcError:
        failure = classify_rpc_error(call.code(), call.details())
        if failure.status is LinkStatus.CONFIG_MISMATCH:
            connections.record_config_mismatch(neighbor, failure.detail)
        else:
            connections.record_connection_failure(neighbor, failure)
        return False
    finally:
        handshake_timer.cancel()
        stream.close()


def _start_timer(seconds: float, callback: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, callback)
    timer.daemon = True
    timer.start()
    return timer
