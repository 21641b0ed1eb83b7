"""Channels and servers with mutual TLS, for peers and status clients."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import StatusReply
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, classify_tls_error
from flower_dsgdam.errors import InputError

SERVICE = "flower_dsgdam.v1.Peer"


def open_channel(address: str, name: str, credentials: Credentials) -> grpc.Channel:
    """A channel that accepts only a certificate for `name`, regardless of `address`."""
    options = [
        ("grpc.ssl_target_name_override", name),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # Otherwise a new channel would inherit the backoff of the previous one.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(f"dns:///{address}", credentials.make_channel_credentials(), options)


def get_status(address: str, name: str, credentials: Credentials, timeout: float) -> dict[str, Any]:
    """Request the status of a running peer. Raises `grpc.RpcError`."""
    with open_channel(address, name, credentials) as channel:
        stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/Status")
        status: dict[str, Any] = json.loads(StatusReply.FromString(stub(b"", timeout)).json)
        return status


def classify_rpc_error(code: grpc.StatusCode, details: str) -> LinkState:
    """The state of a link whose call failed with `code` and `details`."""
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        return LinkState(LinkStatus.CONFIG_MISMATCH, details)
    if code == grpc.StatusCode.CANCELLED:
        return LinkState(LinkStatus.UNREACHABLE, "it does not answer")
    # gRPC reports every transport failure as UNAVAILABLE. Only `details` has the cause.
    if tls_failure := classify_tls_error(details):
        return LinkState(LinkStatus.UNTRUSTED, tls_failure.value)
    if "Connection refused" in details:
        return LinkState(LinkStatus.NOT_LISTENING, details)
    return LinkState(LinkStatus.UNREACHABLE, details)


def start_server(
    bind_address: str,
    credentials: Credentials,
    stream_handler: Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]],
    status_provider: Callable[[], dict[str, Any]],
    max_calls: int = 16,
) -> grpc.Server:
    def handle_status(_: bytes, context: grpc.ServicerContext) -> bytes:
        return StatusReply(json=json.dumps(status_provider())).SerializeToString()

    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Talk": grpc.stream_stream_rpc_method_handler(stream_handler),
        "Status": grpc.unary_unary_rpc_method_handler(handle_status),
    }
    server = grpc.server(
        ThreadPoolExecutor(max_calls),
        [grpc.method_handlers_generic_handler(SERVICE, handlers)],
        options=[("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=max_calls,
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    try:
        server.add_secure_port(bind_address, credentials.make_server_credentials())
    except RuntimeError as error:
        raise InputError(
            f"Cannot listen on {bind_address}: the port is in use, or the address is not local; "
            "free the port or choose another address."
        ) from error
    server.start()
    return server
