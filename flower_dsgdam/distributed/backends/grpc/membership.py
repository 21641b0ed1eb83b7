"""One peer's links and its view of the membership, as a state machine without I/O or a clock.

Each peer floods a versioned advertisement of its live links. The generation is a digest of the
latest advertisement of every peer, so all connected peers converge to the same one. A link delivers
in order, and an advertisement is sent before the frames of the generation that it starts, so a
frame of another generation is always stale.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from itertools import count

from flower_dsgdam.config.fingerprint import find_differences
from flower_dsgdam.distributed.backends.grpc import link_state
from flower_dsgdam.distributed.backends.grpc.link import (
    Link,
    ProtocolError,
    SendStream,
    compute_data_bytes,
)
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import (
    Advertisement,
    Handshake,
    LinkStateUpdate,
    Packet,
)
from flower_dsgdam.topology import Topology

PROTOCOL_VERSION = 2
MAX_HEADER_BYTES = 64
STALE_STREAM_FRACTION = 0.6
"""The fraction of the timeout after which an idle stream is closed, so that a new one is tried."""


class MembershipProtocol:
    def __init__(
        self,
        name: str,
        topology: Topology,
        handshake_config: dict[str, str],
        timeout: float,
        generate_id: Callable[[], int],
    ) -> None:
        self.name, self.topology, self.timeout = name, topology, timeout
        self.handshake_config = handshake_config
        self.links = {neighbor: Link(timeout) for neighbor in topology.neighbors(name)}
        self.advertisements: dict[str, Advertisement] = {}
        self.generation = 0
        self.state = Advertisement.ACTIVE
        self._generate_id = generate_id
        self._incarnation, self._sequence_numbers = generate_id(), count(1)
        self.publish_link_state()

    @property
    def is_active(self) -> bool:
        return self.state == Advertisement.ACTIVE

    def get_live_topology(self) -> Topology:
        """The peers that this one can reach over edges that both endpoints advertise."""
        arcs = {
            (name, neighbor)
            for name, advertisement in self.advertisements.items()
            for neighbor in advertisement.neighbors
        }
        live_edges = [(a, b) for a, b in self.topology.edges if (a, b) in arcs and (b, a) in arcs]
        return self.topology.get_live_component(live_edges, self.name)

    # The handshake: the client makes a request, the server accepts it, the client confirms.

    def make_handshake(self, neighbor: str) -> Handshake:
        link = self.links[neighbor]
        return Handshake(
            protocol_version=PROTOCOL_VERSION,
            name=self.name,
            config=self.handshake_config,
            session_id=link.session_id,
            received_count=link.received_count,
            incarnation=self._incarnation,
            sequence_number=next(self._sequence_numbers),
            shutting_down=not self.is_active,
        )

    def find_config_mismatch(self, handshake: Handshake) -> str | None:
        """A description of the first difference between `handshake` and the local configuration."""
        if (remote_version := handshake.protocol_version) != PROTOCOL_VERSION:
            outdated_peer = handshake.name if remote_version < PROTOCOL_VERSION else self.name
            return (
                f"protocol version is {PROTOCOL_VERSION} on {self.name} but {remote_version} on "
                f"{handshake.name}; upgrade flower_dsgdam on {outdated_peer} and restart it"
            )
        for key, local, remote in find_differences(self.handshake_config, dict(handshake.config)):
            return f"{key[:80]} is {local} on {self.name} but {remote[:80]} on {handshake.name}"
        return None

    def accept_handshake(self, request: Handshake, stream: SendStream, now: float) -> bool:
        """Reply to a client. Returns whether `stream` was attached to its link."""
        link = self.links[request.name]
        if link.stream and self.name < request.name:
            return False  # On a simultaneous open, the client with the smaller name wins.
        if (
            request.incarnation == link.remote_incarnation
            and request.sequence_number <= link.remote_sequence_number
        ):
            return False  # A later handshake has superseded this one.
        self._record_handshake(request)
        if not request.session_id or request.session_id != link.session_id:
            self.disconnect(request.name, link_state.SESSION_RESET, now)
            if self._accepts_session(request, now):
                self._open_session(request.name, self._generate_id(), now)
        stream.put(Packet(handshake=self.make_handshake(request.name)).SerializeToString())
        return self._attach_stream(request, stream, now)

    def confirm_handshake(
        self, reply: Handshake, stream: SendStream, link_version: int, now: float
    ) -> bool:
        """Process a server's reply, unless the link has changed since it had `link_version`.

        Returns whether `stream` was attached to the link.
        """
        link = self.links[reply.name]
        if link.version != link_version:
            return False
        self._record_handshake(reply)
        if reply.session_id != link.session_id:
            self.disconnect(reply.name, link_state.SESSION_RESET, now)
            if reply.session_id and self._accepts_session(reply, now):
                self._open_session(reply.name, reply.session_id, now)
        return self._attach_stream(reply, stream, now)

    def _record_handshake(self, handshake: Handshake) -> None:
        link = self.links[handshake.name]
        link.remote_incarnation = handshake.incarnation
        link.remote_sequence_number = handshake.sequence_number

    def _accepts_session(self, handshake: Handshake, now: float) -> bool:
        both_active = self.is_active and not handshake.shutting_down
        return both_active and now >= self.links[handshake.name].backoff_deadline

    def _open_session(self, neighbor: str, session_id: int, now: float) -> None:
        self.links[neighbor].open(session_id, now)
        self.links[neighbor].send(_serialize_update(self.advertisements.values()))

    def _attach_stream(self, handshake: Handshake, stream: SendStream, now: float) -> bool:
        link = self.links[handshake.name]
        try:
            if link.session_id:
                is_resumed = handshake.session_id == link.session_id
                link.attach(stream, handshake.received_count if is_resumed else 0, now)
        except ProtocolError as error:
            self.disconnect(handshake.name, LinkState(LinkStatus.PROTOCOL_ERROR, str(error)), now)
        return link.stream is stream

    # Packets and timeouts.

    def receive(self, neighbor: str, packet: Packet, packet_bytes: int, now: float) -> None:
        """Process a packet from the link's current stream."""
        link = self.links[neighbor]
        was_up, link.up, link.last_received_time = link.up, True, now
        try:
            match packet.WhichOneof("content"):
                case "chunk":
                    max_bytes = compute_data_bytes(packet.chunk) + MAX_HEADER_BYTES
                    if packet_bytes > max_bytes:
                        raise ProtocolError(
                            f"it sent an oversized chunk of {packet_bytes} bytes, "
                            f"expected at most {max_bytes}"
                        )
                    link.record_received(packet_bytes)
                    if packet.chunk.generation == self.generation:
                        link.enqueue_chunk(packet.chunk)
                case "received_count":
                    link.acknowledge(packet.received_count)
                case "link_state_update":
                    link.record_received(packet_bytes)
                    link.send_heartbeat()
                    self._merge_link_states(neighbor, packet.link_state_update.advertisements, now)
                case _:
                    raise ProtocolError("it sent a malformed packet")
        except ProtocolError as error:
            self.disconnect(neighbor, LinkState(LinkStatus.PROTOCOL_ERROR, str(error)), now)
        if link.up and not was_up:
            self.publish_link_state()

    def tick(self, now: float) -> None:
        """Send heartbeats, and disconnect the neighbors that have timed out."""
        for neighbor, link in self.links.items():
            idle_seconds = now - max(link.last_received_time, link.attach_time)
            if now - link.last_received_time > self.timeout:
                detail = f"no heartbeat within peer-timeout = {self.timeout:g} s"
                self.disconnect(neighbor, LinkState(LinkStatus.HEARTBEAT_TIMEOUT, detail), now)
            elif link.stream and idle_seconds > STALE_STREAM_FRACTION * self.timeout:
                link.detach()
            link.send_heartbeat()

    def disconnect(self, neighbor: str, reason: LinkState, now: float) -> None:
        if self.links[neighbor].session_id:
            self.links[neighbor].close(reason, now)
            if neighbor in self.advertisements[self.name].neighbors:
                self.publish_link_state()

    # Advertisements.

    def publish_link_state(self, superseded_version: int = 0) -> None:
        """Start a new generation by flooding a new local advertisement."""
        previous = self.advertisements.get(self.name)
        if previous and previous.state != Advertisement.ACTIVE:
            return  # A shutdown notice is final.
        advertisement = Advertisement(
            name=self.name,
            version=max(superseded_version, previous.version if previous else 0) + 1,
            neighbors=[name for name, link in self.links.items() if link.up and self.is_active],
            state=self.state,
        )
        self._flood([advertisement], sender=None)

    def publish_shutdown_notice(self, finished: bool) -> None:
        self.state = Advertisement.FINISHED if finished else Advertisement.STOPPED
        self.publish_link_state()

    def _merge_link_states(
        self, sender: str, advertisements: Sequence[Advertisement], now: float
    ) -> None:
        updates = {}
        for advertisement in advertisements:
            if not self._is_valid_advertisement(advertisement):
                raise ProtocolError("it advertised a peer or a link that is not in the graph")
            stored = self.advertisements.get(advertisement.name)
            if stored is None or _get_version_key(advertisement) > _get_version_key(stored):
                updates[advertisement.name] = advertisement
        # A local advertisement from before a restart must be superseded by a higher version.
        pre_restart = updates.pop(self.name, None)
        if updates and self.is_active:
            self._flood(list(updates.values()), sender)
        if pre_restart:
            self.publish_link_state(superseded_version=pre_restart.version)
        if any(
            advertisement.name == sender and advertisement.state != Advertisement.ACTIVE
            for advertisement in advertisements
        ):
            self.disconnect(sender, link_state.PEER_SHUTDOWN, now)

    def _is_valid_advertisement(self, advertisement: Advertisement) -> bool:
        if advertisement.name not in self.topology.graph or advertisement.version >= 2**62:
            return False
        configured_neighbors = self.topology.graph[advertisement.name].keys()
        neighbors = advertisement.neighbors
        return len(configured_neighbors & set(neighbors)) == len(neighbors)

    def _flood(self, updates: list[Advertisement], sender: str | None) -> None:
        """Store `updates`, start their generation, and send them to all neighbors but `sender`."""
        self.advertisements.update((update.name, update) for update in updates)
        versions = sorted(
            (name, _get_version_key(advertisement))
            for name, advertisement in self.advertisements.items()
        )
        self.generation = int.from_bytes(blake2b(repr(versions).encode(), digest_size=8).digest())
        packet = _serialize_update(updates)
        for neighbor, link in self.links.items():
            link.clear_receive_queue()
            if neighbor != sender:
                link.send(packet)


def _get_version_key(advertisement: Advertisement) -> tuple[int, int, list[str]]:
    """A total order on one peer's advertisements, whose versions may repeat after a restart."""
    return advertisement.version, advertisement.state, list(advertisement.neighbors)


def _serialize_update(advertisements: Iterable[Advertisement]) -> bytes:
    update = LinkStateUpdate(advertisements=advertisements)
    return Packet(link_state_update=update).SerializeToString()
