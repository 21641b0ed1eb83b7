"""Membership protocols connected by in-memory streams. The test controls clock and schedule."""

from collections import deque
from itertools import count

from flower_dsgdam.distributed.backends.grpc.membership import MembershipProtocol
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Chunk, Packet

TIMEOUT = 10.0


class StreamEndpoint:
    """One endpoint of a stream. `None` in its send queue marks the end of the stream."""

    def __init__(self, peer):
        self.peer, self.queue, self.is_open = peer, deque(), True
        self.remote, self.received_handshake = None, False
        self.link_version = None
        """Set only on the client's endpoint."""

    def put(self, packet):
        if self.is_open:
            self.queue.append(packet)

    def close(self):
        self.put(None)
        self.is_open = False


class FakeNetwork:
    def __init__(self, topology, random):
        self.topology, self.random, self.now = topology, random, 0.0
        self.peers, self.endpoints, self.blocked_edges = {}, [], set()
        self._ids = count(1)
        for name in topology.names:
            self.start_peer(name)

    def start_peer(self, name):
        self.kill_peer(name)
        self.peers[name] = MembershipProtocol(
            name, self.topology, {}, TIMEOUT, lambda: next(self._ids)
        )

    def kill_peer(self, name):
        """Crash without a shutdown notice. Packets in flight may still arrive."""
        self.peers.pop(name, None)

    def shut_down_peer(self, name):
        self.peers[name].publish_shutdown_notice(finished=False)

    def open_stream(self, name, neighbor):
        peer, link = self.peers[name], self.peers[name].links[neighbor]
        if link.stream or self.now < link.backoff_deadline or neighbor not in self.peers:
            return
        client, server = StreamEndpoint(peer), StreamEndpoint(self.peers[neighbor])
        client.remote, server.remote, client.link_version = server, client, link.version
        client.put(Packet(handshake=peer.make_handshake(neighbor)).SerializeToString())
        self.endpoints += [client, server]

    def reset_stream(self, local):
        """Drop some packets in flight. Each endpoint detects the reset independently."""
        for endpoint in (local, local.remote):
            retained_count = self.random.randint(0, len(endpoint.queue))
            endpoint.queue = deque([*list(endpoint.queue)[:retained_count], None])
            endpoint.is_open = False

    def get_ready_senders(self):
        return [
            endpoint
            for endpoint in self.endpoints
            if endpoint.queue
            and frozenset((endpoint.peer.name, endpoint.remote.peer.name)) not in self.blocked_edges
        ]

    def deliver_packet(self, sender):
        """Process a packet as `streams` and `connection_manager` do."""
        serialized, receiver, sender_name = sender.queue.popleft(), sender.remote, sender.peer.name
        peer, link = receiver.peer, receiver.peer.links[sender_name]
        if self.peers.get(peer.name) is not peer:
            return
        if serialized is None:
            if link.stream is receiver:
                link.detach()
            receiver.close()
        elif not receiver.received_handshake:
            receiver.received_handshake, handshake = True, Packet.FromString(serialized).handshake
            if receiver.link_version is None:
                attached = peer.accept_handshake(handshake, receiver, self.now)
            else:
                attached = peer.confirm_handshake(
                    handshake, receiver, receiver.link_version, self.now
                )
            if not attached:
                receiver.close()
        elif link.stream is receiver:
            peer.receive(sender_name, Packet.FromString(serialized), len(serialized), self.now)

    def flush_packets(self):
        for _ in range(100_000):
            if not (senders := self.get_ready_senders()):
                self.endpoints = [
                    endpoint
                    for endpoint in self.endpoints
                    if endpoint.is_open or endpoint.remote.is_open or endpoint.queue
                ]
                return
            self.deliver_packet(self.random.choice(senders))
        raise AssertionError("the peers are still sending after 100,000 packets")

    def advance_clock(self, seconds=1.0):
        self.now += seconds
        for peer in self.peers.values():
            peer.tick(self.now)

    def get_arcs(self):
        return [(name, neighbor) for name, peer in self.peers.items() for neighbor in peer.links]

    def get_links(self):
        return [link for peer in self.peers.values() for link in peer.links.values()]

    def run_for(self, seconds):
        """Connect and deliver packets, without new faults."""
        for _ in range(round(seconds / 2)):
            for name, neighbor in self.random.sample(self.get_arcs(), len(self.get_arcs())):
                if frozenset((name, neighbor)) not in self.blocked_edges:
                    self.open_stream(name, neighbor)
                if self.random.random() < 0.8:
                    self.flush_packets()
            self.flush_packets()
            self.advance_clock(2.0)
        self.flush_packets()

    def send_frame(self, name, neighbor, frame_index):
        peer = self.peers[name]
        packet = Packet(chunk=Chunk(generation=peer.generation, frame_index=frame_index))
        peer.links[neighbor].send(packet.SerializeToString())

    def get_received_frames(self, name, neighbor):
        return [chunk.frame_index for chunk in self.peers[name].links[neighbor].receive_queue]
