"""One edge as a state machine without I/O: a session that outlives the streams that carry it."""

from collections import deque
from typing import Protocol

from flower_dsgdam.distributed.backends.grpc import link_state
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Chunk, Packet

CHUNK_BYTES = 1 << 19
"""Small enough that a link of 1 Mbit/s delivers a chunk well within the default timeout."""
MAX_UNACKNOWLEDGED_BYTES = 1 << 22
FLAPS_BEFORE_BACKOFF = 2
"""How often a link may fail in quick succession before its reconnection is delayed."""
STABLE_SESSION_TIMEOUTS = 6
"""A session that lasts this many timeouts resets the flap count."""
MAX_BACKOFF_EXPONENT = 5


class ProtocolError(Exception):
    """A neighbor violated the wire protocol."""


class SendStream(Protocol):
    """The sending side of a stream. Packets arrive in order, until the stream breaks."""

    def put(self, packet: bytes) -> None: ...

    def close(self) -> None: ...


class Link:
    """Delivers each packet exactly once and in order, for as long as the session lasts."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.session_id = 0
        """Zero while no session is open."""
        self.up = False
        """Whether a packet has arrived in this session. Only then is the link advertised."""
        self.down_state = link_state.CONNECTING
        """The state to report while `up` is false."""
        self.stream: SendStream | None = None
        self.version = 0
        """Increases with each new session or stream, so that a stale handshake is detected."""
        self.remote_incarnation = self.remote_sequence_number = 0
        """Of the neighbor's latest handshake."""
        self.last_received_time = self.attach_time = self.backoff_deadline = self._open_time = 0.0
        self.retransmit_queue: deque[bytes] = deque()
        self.receive_queue: deque[Chunk] = deque()
        self.received_count = self.receive_queue_bytes = 0
        self._acknowledged_count = self._unacknowledged_bytes = self._flap_count = 0

    def open(self, session_id: int, now: float) -> None:
        self.session_id, self.down_state = session_id, link_state.CONNECTING
        self._open_time = self.last_received_time = now

    def close(self, reason: LinkState, now: float) -> None:
        """End the session and discard its queued packets."""
        if self.up:
            was_stable = now - self._open_time > STABLE_SESSION_TIMEOUTS * self.timeout
            self._flap_count = 1 if was_stable else self._flap_count + 1
            exponent = min(max(self._flap_count - FLAPS_BEFORE_BACKOFF, 0), MAX_BACKOFF_EXPONENT)
            self.backoff_deadline = now + (2**exponent - 1) * self.timeout
        self.detach()
        self.session_id = self.received_count = self._acknowledged_count = 0
        self.down_state, self.up = reason, False
        self.retransmit_queue.clear()
        self.clear_receive_queue()

    def attach(self, stream: SendStream, remote_received_count: int, now: float) -> None:
        """Resume the session on a new stream."""
        self.detach()
        self.acknowledge(remote_received_count)
        # `last_received_time` stays, or a stream that always breaks would be retried forever.
        self.stream, self.attach_time = stream, now
        for packet in self.retransmit_queue:
            stream.put(packet)
        self.send_heartbeat()

    def detach(self) -> None:
        self.version += 1
        if self.stream:
            self.stream.close()
        self.stream = None

    def send(self, packet: bytes) -> None:
        if self.session_id:
            self.retransmit_queue.append(packet)
            if self.stream:
                self.stream.put(packet)

    def acknowledge(self, remote_received_count: int) -> None:
        """Remove the packets that the neighbor has received from the retransmit queue."""
        new_count = remote_received_count - self._acknowledged_count
        if not 0 <= new_count <= len(self.retransmit_queue):
            sent_count = self._acknowledged_count + len(self.retransmit_queue)
            raise ProtocolError(
                f"it sent received_count {remote_received_count}, "
                f"expected {self._acknowledged_count} to {sent_count}"
            )
        for _ in range(new_count):
            self.retransmit_queue.popleft()
        self._acknowledged_count = remote_received_count

    def send_heartbeat(self) -> None:
        """A heartbeat also acknowledges all packets received so far."""
        self._unacknowledged_bytes = 0
        if self.stream:
            self.stream.put(Packet(received_count=self.received_count).SerializeToString())

    def record_received(self, packet_bytes: int) -> None:
        """Count a numbered packet."""
        self.received_count += 1
        self._unacknowledged_bytes += packet_bytes
        if self._unacknowledged_bytes >= MAX_UNACKNOWLEDGED_BYTES:
            self.send_heartbeat()

    def enqueue_chunk(self, chunk: Chunk) -> None:
        self.receive_queue.append(chunk)
        self.receive_queue_bytes += _estimate_memory_bytes(chunk)

    def dequeue_chunk(self) -> Chunk:
        chunk = self.receive_queue.popleft()
        self.receive_queue_bytes -= _estimate_memory_bytes(chunk)
        return chunk

    def clear_receive_queue(self) -> None:
        self.receive_queue.clear()
        self.receive_queue_bytes = 0


def compute_data_bytes(chunk: Chunk) -> int:
    """The length of `chunk.data` that the chunk's header implies."""
    return max(0, min(CHUNK_BYTES, chunk.frame_bytes - chunk.offset))


def _estimate_memory_bytes(chunk: Chunk) -> int:
    return compute_data_bytes(chunk) + 1024
