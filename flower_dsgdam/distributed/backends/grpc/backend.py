"""A peer's backend: it connects to its neighbors, and creates a group for each generation."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flower_dsgdam.distributed.backends.grpc.connection_manager import (
    CONFIG_MISMATCH_REMEDY,
    ConnectionManager,
    MembershipSnapshot,
)
from flower_dsgdam.distributed.backends.grpc.group import GrpcGroup
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.streams import run_reconnect_loop, start_peer_server
from flower_dsgdam.distributed.backends.grpc.tls import Credentials
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.topology import Topology

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 5.0
POLL_INTERVAL = 0.5
RENDEZVOUS_LOG_INTERVAL = 30.0
ISOLATION_TIMEOUT_FACTOR = 3
"""How many heartbeat timeouts a peer without live links waits before it continues alone."""


class ConfigMismatchError(InputError):
    """Every neighbor has a different handshake configuration or protocol version."""


@dataclass(frozen=True)
class PeerEndpoint:
    """A peer's identity and addresses."""

    name: str
    bind_address: str
    addresses: dict[str, str]
    """By neighbor. A neighbor without an address must connect to this peer."""
    credentials: Credentials


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    heartbeat: float
    """How long a link may go without a packet before it is closed."""
    startup: float
    """How long to wait for peers that have not started yet."""


class GrpcBackend:
    """Listens from construction until `shutdown`."""

    def __init__(
        self,
        endpoint: PeerEndpoint,
        topology: Topology,
        handshake_config: dict[str, str],
        timeouts: Timeouts,
    ) -> None:
        self.topology = topology
        self.local_workers: tuple[str, ...] = (endpoint.name,)
        self.status_provider: Callable[[], dict[str, Any]] = dict
        """Returns additional fields for the reply to a status request."""
        self._cancel_requested = threading.Event()
        self._failed_peers: frozenset[str] = frozenset()
        self._failed_peers_lock = threading.Lock()
        self._handshake_config, self._timeouts = handshake_config, timeouts
        self._rendezvous_complete = False
        self._connections = connections = ConnectionManager(
            endpoint.name, topology, handshake_config, timeouts.heartbeat
        )
        self._server = start_peer_server(
            connections, endpoint.bind_address, endpoint.credentials, self._get_status
        )
        threading.Thread(target=connections.run_heartbeat_loop, daemon=True).start()
        for neighbor in connections.neighbors.intersection(endpoint.addresses):
            arguments = (connections, neighbor, endpoint.addresses[neighbor], endpoint.credentials)
            threading.Thread(target=run_reconnect_loop, args=arguments, daemon=True).start()

    @property
    def rendezvous_complete(self) -> bool:
        """Whether the initial wait for the other peers has ended."""
        return self._rendezvous_complete

    def cancel_rendezvous(self) -> None:
        """Stop waiting for peers to start or reconnect. Safe to call from a signal handler."""
        self._cancel_requested.set()

    def mark_failed(self, names: Iterable[str]) -> None:
        """Add `names` to the peers that are known to have failed, and so are not waited for."""
        with self._failed_peers_lock:
            self._failed_peers = self._failed_peers.union(names)

    def get_link_statuses(self) -> dict[str, LinkState]:
        """The state of the link to each neighbor."""
        return self._connections.get_link_statuses()

    def join_group(self, step: int) -> GrpcGroup:
        snapshot = self._connections.get_snapshot()
        if not self._rendezvous_complete:
            snapshot = self._wait_for_rendezvous(snapshot)
            self._rendezvous_complete = True
        snapshot = self._wait_for_reconnection(snapshot)
        group = GrpcGroup(self._connections, snapshot.generation, snapshot.live_topology)
        group.exchange_ready_frames()
        return group

    def start_new_generation(self) -> None:
        self._connections.start_new_generation()

    def any_peer_finished(self) -> bool:
        return self._connections.any_peer_finished()

    def shutdown(self, finished: bool) -> None:
        """Notify the other peers, deliver the remaining frames, and stop the server."""
        self._connections.shutdown(finished, min(self._timeouts.heartbeat, SHUTDOWN_TIMEOUT))
        self._server.stop(0.5).wait()

    def _wait_for_rendezvous(self, snapshot: MembershipSnapshot) -> MembershipSnapshot:
        """Wait for the full graph, unless training has started or the missing peers have failed."""
        start_time = change_time = log_time = time.monotonic()
        generation, names = snapshot.generation, self.topology.names
        while snapshot.live_topology is not self.topology:
            now, live_names = time.monotonic(), snapshot.live_topology.names
            if generation != snapshot.generation:
                generation, change_time = snapshot.generation, now
            is_connected = len(live_names) > 1
            is_stable = (
                is_connected
                and len(snapshot.known_peers) == len(names)
                and now - change_time > self._timeouts.heartbeat
            )
            failed_peers = self._failed_peers
            only_failed_missing = failed_peers and failed_peers.union(live_names).issuperset(names)
            if is_stable or only_failed_missing or snapshot.has_queued_chunks:
                break
            if not is_connected:
                _raise_if_all_mismatched(snapshot.links)
            if self._cancel_requested.is_set():
                raise RunError("The peer was stopped while it waited for the other peers to start.")
            if now - start_time > self._timeouts.startup:
                if is_connected:
                    break
                raise RunError(
                    f"{self._connections.name} reached no neighbor within start-timeout = "
                    f"{self._timeouts.startup:g} s ({_format_down_links(snapshot.links)}); "
                    "check their addresses and firewalls."
                )
            if now - log_time > RENDEZVOUS_LOG_INTERVAL:
                missing_names = ", ".join([name for name in names if name not in live_names][:10])
                log.info("Waiting for %s. %s", missing_names, _format_down_links(snapshot.links))
                log_time = now
            snapshot = self._connections.wait_for_update(snapshot, POLL_INTERVAL)
        return snapshot

    def _wait_for_reconnection(self, snapshot: MembershipSnapshot) -> MembershipSnapshot:
        """Pause an isolated peer, which would otherwise finish alone before it could rejoin."""
        deadline = time.monotonic() + ISOLATION_TIMEOUT_FACTOR * self._timeouts.heartbeat
        while (
            len(self.topology.names) > 2
            and len(snapshot.live_topology.names) == 1
            and self._connections.neighbors - snapshot.exited_peers - self._failed_peers
            and not self._cancel_requested.is_set()
            and time.monotonic() <= deadline
        ):
            snapshot = self._connections.wait_for_update(snapshot, POLL_INTERVAL)
        return snapshot

    def _get_status(self) -> dict[str, Any]:
        """The keys are those of `dsgdam status --json`."""
        links = {name: state.detail for name, state in self.get_link_statuses().items()}
        for name, idle_seconds in self._connections.get_stalled_links().items():
            links[name] = f"silent for {idle_seconds:.0f} s"
        status = {"name": self._connections.name, "terms": self._handshake_config, "links": links}
        return status | self.status_provider()


def _raise_if_all_mismatched(links: dict[str, LinkState]) -> None:
    if all(state.status is LinkStatus.CONFIG_MISMATCH for state in links.values()):
        detail = min(state.detail for state in links.values())
        raise ConfigMismatchError(
            f"The peers are configured for different runs: {detail}. {CONFIG_MISMATCH_REMEDY}"
        )


def _format_down_links(links: dict[str, LinkState]) -> str:
    return "; ".join(
        f"{name}: {state.detail}"
        for name, state in links.items()
        if state.status is not LinkStatus.UP
    )
