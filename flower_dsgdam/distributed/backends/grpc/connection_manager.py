"""Thread-safe access to the membership protocol, for the stream threads and the training thread."""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from flower_dsgdam.distributed.backends.grpc import link_state
from flower_dsgdam.distributed.backends.grpc.link import Link, SendStream
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.membership import MembershipProtocol
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Advertisement, Chunk, Handshake, Packet
from flower_dsgdam.distributed.group import MembershipChangedError
from flower_dsgdam.topology import Topology

log = logging.getLogger(__name__)

MIN_RECEIVE_QUEUE_BYTES = 1 << 24
HEARTBEATS_PER_TIMEOUT = 10
CONFIG_MISMATCH_REMEDY = "All peers need the same options and the same version of flower_dsgdam."


@dataclass(frozen=True)
class MembershipSnapshot:
    """A consistent copy of the membership state."""

    generation: int
    live_topology: Topology
    links: dict[str, LinkState]
    known_peers: frozenset[str]
    """The peers that have sent an advertisement."""
    exited_peers: frozenset[str]
    """The peers that have sent a shutdown notice."""
    has_queued_chunks: bool
    update_count: int


@dataclass(frozen=True)
class PendingHandshake:
    request: Handshake
    link_version: int


class ConnectionManager:
    """Public methods acquire the lock themselves. Private methods require that it is held."""

    def __init__(
        self, name: str, topology: Topology, handshake_config: dict[str, str], timeout: float
    ) -> None:
        self.name, self.timeout = name, timeout
        self.neighbors = frozenset(topology.neighbors(name))
        self._membership = MembershipProtocol(
            name, topology, handshake_config, timeout, lambda: 1 + secrets.randbits(63)
        )
        self._lock = threading.Lock()
        self._chunk_available = threading.Condition(self._lock)
        """The training thread waits on it."""
        self._state_changed = threading.Condition(self._lock)
        """For threads that wait for a stream to end, or for space in a receive queue."""
        self._closed = threading.Event()
        self._config_mismatches: dict[str, LinkState] = {}
        self._max_receive_queue_bytes = MIN_RECEIVE_QUEUE_BYTES
        self._was_up = dict.fromkeys(self.neighbors, False)
        self._update_count = 0

    # Queries.

    @property
    def generation(self) -> int:
        """Read at every step, so without the lock: reading one attribute is atomic."""
        return self._membership.generation

    def get_snapshot(self) -> MembershipSnapshot:
        with self._lock:
            return self._make_snapshot()

    def wait_for_update(self, previous: MembershipSnapshot, timeout: float) -> MembershipSnapshot:
        """A new snapshot, as soon as it may differ from `previous`, or after `timeout` seconds."""
        with self._lock:
            if (
                self._update_count == previous.update_count
                and self._has_queued_chunks() == previous.has_queued_chunks
            ):
                self._chunk_available.wait(timeout)
            return self._make_snapshot()

    def get_link_statuses(self) -> dict[str, LinkState]:
        with self._lock:
            return self._get_link_statuses()

    def get_stalled_links(self) -> dict[str, float]:
        """Seconds since the last packet, for links that are up but lack a stream or heartbeats."""
        with self._lock:
            now, max_idle_seconds = time.monotonic(), 2 * self.timeout / HEARTBEATS_PER_TIMEOUT
            # With a long timeout, a stream breaks long before a heartbeat is overdue.
            return {
                name: now - link.last_received_time
                for name, link in self._membership.links.items()
                if link.up and (not link.stream or now - link.last_received_time > max_idle_seconds)
            }

    def any_peer_finished(self) -> bool:
        with self._lock:
            return any(
                advertisement.state == Advertisement.FINISHED
                for advertisement in self._membership.advertisements.values()
            )

    # Frames.

    def send(
        self, generation: int, neighbors: Iterable[str], packet: bytes, frame_bytes: int
    ) -> None:
        with self._lock:
            if self._membership.generation != generation:
                raise MembershipChangedError
            # A correct neighbor is at most one frame ahead, and its frames have the local size.
            if 3 * frame_bytes > self._max_receive_queue_bytes:
                self._max_receive_queue_bytes = 3 * frame_bytes
                self._state_changed.notify_all()
            for neighbor in neighbors:
                self._membership.links[neighbor].send(packet)

    def receive_chunk(self, generation: int, neighbor: str) -> Chunk:
        """Wait for a neighbor's next chunk, until `generation` ends."""
        link = self._membership.links[neighbor]
        with self._lock:
            while self._membership.generation == generation:
                if link.receive_queue:
                    if self._is_receive_queue_full(link):
                        self._state_changed.notify_all()
                    return link.dequeue_chunk()
                self._chunk_available.wait()
        raise MembershipChangedError

    # Handshakes.

    def start_handshake(self, neighbor: str) -> PendingHandshake | None:
        """The request for a new stream, or `None` if the link has a stream or is in backoff."""
        with self._lock:
            link = self._membership.links[neighbor]
            if link.stream or time.monotonic() < link.backoff_deadline:
                return None
            return PendingHandshake(self._membership.make_handshake(neighbor), link.version)

    def find_config_mismatch(self, handshake: Handshake) -> str | None:
        with self._lock:
            return self._membership.find_config_mismatch(handshake)

    def accept_handshake(self, request: Handshake, stream: SendStream) -> bool:
        """Reply to a request whose configuration matches. Returns whether `stream` was attached."""
        with self._lock:
            self._config_mismatches.pop(request.name, None)
            attached = self._membership.accept_handshake(request, stream, time.monotonic())
            self._notify_waiters()
            return attached

    def confirm_handshake(self, reply: Handshake, stream: SendStream, link_version: int) -> bool:
        """Process a reply whose configuration matches. Returns whether `stream` was attached."""
        with self._lock:
            self._config_mismatches.pop(reply.name, None)
            now, link = time.monotonic(), self._membership.links[reply.name]
            attached = self._membership.confirm_handshake(reply, stream, link_version, now)
            if not link.session_id:
                link.down_state = link_state.SESSION_DECLINED
            self._notify_waiters()
            return attached

    def record_config_mismatch(self, neighbor: str, detail: str) -> None:
        with self._lock:
            if neighbor not in self._config_mismatches:
                log.warning("Rejected %s: %s. %s", neighbor, detail, CONFIG_MISMATCH_REMEDY)
            self._config_mismatches[neighbor] = LinkState(LinkStatus.CONFIG_MISMATCH, detail)
            self._notify_waiters()

    def record_connection_failure(self, neighbor: str, failure: LinkState) -> None:
        with self._lock:
            link = self._membership.links[neighbor]
            if failure.status is LinkStatus.NOT_LISTENING and not self._membership.is_active:
                # The neighbor has exited, so it will never acknowledge the shutdown notice.
                self._membership.disconnect(neighbor, link_state.PEER_SHUTDOWN, time.monotonic())
                self._notify_waiters()
            elif not link.session_id:
                if failure.status is LinkStatus.UNTRUSTED and failure != link.down_state:
                    log.warning("Cannot trust %s: %s.", neighbor, failure.detail)
                link.down_state = failure

    def wait_for_stream_end(self, neighbor: str) -> bool:
        """Block while the link has a stream. Returns whether it had one."""
        with self._lock:
            link = self._membership.links[neighbor]
            had_stream = link.stream is not None
            self._state_changed.wait_for(lambda: link.stream is None)
            return had_stream

    # Membership changes.

    def start_new_generation(self) -> None:
        with self._lock:
            self._membership.publish_link_state()
            self._notify_waiters()

    def disconnect(self, neighbor: str, reason: LinkState) -> None:
        with self._lock:
            self._membership.disconnect(neighbor, reason, time.monotonic())
            self._notify_waiters()

    def shutdown(self, finished: bool, timeout: float) -> None:
        """Send the shutdown notice, wait up to `timeout` seconds for its delivery, and close."""
        with self._lock:
            links = self._membership.links.values()
            self._membership.publish_shutdown_notice(finished)
            self._state_changed.wait_for(
                lambda: not any(link.retransmit_queue for link in links), timeout
            )
            self._closed.set()
            for link in links:
                link.close(link_state.PEER_SHUTDOWN, time.monotonic())
            self._notify_waiters()

    def wait_for_shutdown(self, timeout: float) -> bool:
        """Returns whether `shutdown` closed the links within `timeout` seconds."""
        return self._closed.wait(timeout)

    # Thread bodies.

    def run_heartbeat_loop(self) -> None:
        """Send heartbeats and check timeouts, until shutdown."""
        interval, previous_time = self.timeout / HEARTBEATS_PER_TIMEOUT, time.monotonic()
        while not self._closed.wait(interval):
            with self._lock:
                now = time.monotonic()
                # No timeout runs while this process is suspended or applies backpressure.
                suspended_seconds = max(0.0, now - previous_time - 2 * interval)
                for link in self._membership.links.values():
                    link.last_received_time = (
                        now
                        if self._is_receive_queue_full(link)
                        else min(now, link.last_received_time + suspended_seconds)
                    )
                self._membership.tick(now)
                self._notify_waiters()
                previous_time = now

    def run_receive_loop(self, neighbor: str, stream: SendStream, packets: Iterator[bytes]) -> None:
        """Process the incoming `packets` of `stream`, until it ends."""
        membership, link = self._membership, self._membership.links[neighbor]
        try:
            for serialized in packets:
                packet = parse_packet(serialized)
                with self._lock:
                    if link.stream is not stream:
                        continue  # Closing now would drop the last packets sent on this stream.
                    generation = membership.generation
                    membership.receive(neighbor, packet, len(serialized), time.monotonic())
                    if generation == membership.generation and link.receive_queue:
                        self._chunk_available.notify()
                    else:
                        self._notify_waiters()
                    # Backpressure: while nothing is read, gRPC's flow control blocks the sender.
                    while link.stream is stream and self._is_receive_queue_full(link):
                        self._state_changed.wait()
        finally:
            with self._lock:
                if link.stream is stream:
                    link.detach()
                self._notify_waiters()

    # The caller holds the lock.

    def _notify_waiters(self) -> None:
        """Call after any change to the membership state other than a new chunk."""
        self._update_count += 1
        self._chunk_available.notify_all()
        self._state_changed.notify_all()
        for name, link in self._membership.links.items():
            if self._was_up[name] and not link.up and self._membership.is_active:
                _log_link_failure(name, link.down_state)
            self._was_up[name] = link.up

    def _make_snapshot(self) -> MembershipSnapshot:
        advertisements = self._membership.advertisements
        return MembershipSnapshot(
            generation=self._membership.generation,
            live_topology=self._membership.get_live_topology(),
            links=self._get_link_statuses(),
            known_peers=frozenset(advertisements),
            exited_peers=frozenset(
                name
                for name, advertisement in advertisements.items()
                if advertisement.state != Advertisement.ACTIVE
            ),
            has_queued_chunks=self._has_queued_chunks(),
            update_count=self._update_count,
        )

    def _get_link_statuses(self) -> dict[str, LinkState]:
        return {
            name: link_state.UP if link.up else self._config_mismatches.get(name, link.down_state)
            for name, link in self._membership.links.items()
        }

    def _has_queued_chunks(self) -> bool:
        return any(link.receive_queue for link in self._membership.links.values())

    def _is_receive_queue_full(self, link: Link) -> bool:
        return link.receive_queue_bytes > self._max_receive_queue_bytes


def parse_packet(serialized: bytes) -> Packet:
    """Malformed bytes give an empty packet, which the membership protocol rejects."""
    with suppress(DecodeError):
        return Packet.FromString(serialized)
    return Packet()


def _log_link_failure(neighbor: str, state: LinkState) -> None:
    if state.status is LinkStatus.CONNECTING:  # One handshake closed a session and opened the next.
        state = link_state.SESSION_RESET
    if state.status is not LinkStatus.PEER_SHUTDOWN:
        log.warning("The link to %s failed: %s.", neighbor, state.detail)
