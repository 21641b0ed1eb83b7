"""Requests the status of peers. Health probes run it periodically, so it must not import torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from pydantic import ConfigDict, ValidationError

from flower_dsgdam.distributed.backends.grpc import endpoints
from flower_dsgdam.distributed.backends.grpc.link_state import LinkStatus
from flower_dsgdam.distributed.backends.grpc.tls import Credentials
from flower_dsgdam.errors import RunError
from flower_dsgdam.runtime.address import Address
from flower_dsgdam.runtime.bundle import OPERATOR_FILE, Bundle, OperatorBundle
from flower_dsgdam.runtime.peer_status import PeerState
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.summary import RunStatus

STATUS_FORMAT = 1
RPC_TIMEOUT = 5.0
MAX_CONCURRENT_REQUESTS = 64


class PeerStatus(Schema):
    """A device's entry in `dsgdam status --json`."""

    # During an upgrade, a newer peer can send additional keys.
    model_config = ConfigDict(extra="allow")

    answered: bool = stored_as("answered")
    name: str | None = stored_as("name", default=None)
    handshake_config: dict[str, str] | None = stored_as("terms", default=None)
    links: dict[str, str] = stored_as("links", default={})
    """Each neighbor's `LinkState.detail`."""
    state: PeerState | RunStatus | None = stored_as("state", default=None)
    """None while a peer is listening but has not created its trainer."""
    step: int | None = stored_as("step", default=None)
    target_step: int | None = stored_as("steps", default=None)
    steps_per_second: float | None = stored_as("steps_per_second", default=None)
    metrics: dict[str, Any] = stored_as("metrics", default={})
    reason: str | None = stored_as("reason", default=None)

    @classmethod
    def from_failure(cls, state: PeerState, reason: str) -> Self:
        return cls(answered=False, state=state, reason=reason)

    @property
    def state_label(self) -> str:
        return self.state or "starting"

    @property
    def is_healthy(self) -> bool:
        return self.answered and self.state is not RunStatus.FAILED

    def to_stored(self) -> dict[str, Any]:
        """Omits the keys that the peer did not send."""
        return self.model_dump(by_alias=True, exclude_unset=True)


@dataclass(frozen=True)
class StatusClient:
    """The operator's bundle queries every device. A device's queries itself and its neighbors."""

    addresses: dict[str, str]
    """By device name. A device that accepts no connections has the empty string."""
    credentials: Credentials

    @classmethod
    def from_directory(cls, bundle_directory: Path) -> Self:
        if (bundle_directory / OPERATOR_FILE).exists():
            bundle = OperatorBundle.read(bundle_directory)
            return cls(bundle.operator.addresses, bundle.credentials)
        return cls.from_bundle(Bundle.read(bundle_directory))

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        peer = bundle.peer
        addresses = {peer.name: _get_local_address(bundle)} | {
            name: peer.addresses.get(name, "") for name in bundle.topology.neighbors(peer.name)
        }
        return cls(addresses, bundle.credentials)

    def get_all_statuses(self) -> dict[str, PeerStatus]:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            statuses = pool.map(self.request_status, self.addresses)
            return dict(zip(self.addresses, statuses, strict=True))

    def request_status(self, name: str) -> PeerStatus:
        if not (address := self.addresses[name]):
            reason = "it only makes outgoing connections; see its neighbors' links"
            return PeerStatus.from_failure(PeerState.NO_ADDRESS, reason)
        try:
            reply = endpoints.get_status(address, name, self.credentials, RPC_TIMEOUT)
            return PeerStatus.from_stored({"answered": True} | reply)
        except grpc.RpcError as error:
            return _rpc_error_to_status(error, address)
        except ValidationError as error:
            # One invalid reply must not hide the other devices' statuses.
            key = error.errors()[0]["loc"][0]
            reason = f"its status has an invalid '{key}'; install the same version on all hosts"
            return PeerStatus.from_failure(PeerState.UNREACHABLE, reason)


def check_health(bundle: Bundle) -> None:
    """Call the gRPC health service of the bundle's own peer. Raises RunError unless it serves."""
    address, name = _get_local_address(bundle), bundle.peer.name
    try:
        with endpoints.open_channel(address, name, bundle.credentials) as channel:
            stub: Any = HealthStub(channel)  # Its type stubs omit the methods.
            reply = stub.Check(HealthCheckRequest(), 3 * RPC_TIMEOUT)
    except grpc.RpcError as error:
        reason = _rpc_error_to_status(error, address).reason
        raise RunError(f"{name} is not healthy: {reason}.") from error
    if reply.status != HealthCheckResponse.SERVING:
        raise RunError(f"{name} is not serving.")


def _get_local_address(bundle: Bundle) -> str:
    return str(Address.parse(bundle.peer.bind_address).to_local_address())


def _rpc_error_to_status(error: grpc.RpcError, address: str) -> PeerStatus:
    link = endpoints.classify_rpc_error(error.code(), error.details() or "")
    if link.status is LinkStatus.UNTRUSTED:
        return PeerStatus.from_failure(PeerState.REFUSED, link.detail)
    if link.status is LinkStatus.NOT_LISTENING:
        return PeerStatus.from_failure(PeerState.NOT_RUNNING, f"no process listens on {address}")
    # The state is decided. gRPC's text only selects a shorter message.
    if "resolv" in link.detail or "DNS" in link.detail:
        reason = f"cannot resolve the host name in {address}"
    elif error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        reason = f"the request to {address} timed out; check the address and the firewalls"
    else:
        reason = f"{address}: {link.detail.rpartition('last error: ')[2]}"
    return PeerStatus.from_failure(PeerState.UNREACHABLE, reason)
