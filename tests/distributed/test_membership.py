"""The link and membership protocols as state machines, over seeded random schedules."""

from random import Random

import networkx as nx
import pytest

from flower_dsgdam.distributed.backends.grpc import link_state
from flower_dsgdam.distributed.backends.grpc.link_state import LinkStatus
from flower_dsgdam.distributed.backends.grpc.membership import PROTOCOL_VERSION, MembershipProtocol
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import (
    Advertisement,
    Chunk,
    LinkStateUpdate,
    Packet,
)
from flower_dsgdam.topology import make_topology
from tests.distributed.fake_network import TIMEOUT, FakeNetwork


def make_connected_network(topology_name="line", worker_count=2, seed=0):
    network = FakeNetwork(make_topology(topology_name, worker_count, seed), Random(seed))
    network.run_for(10)
    assert all(peer.get_live_topology() is network.topology for peer in network.peers.values())
    return network


def run_random_event(network, reset_probability):
    """Run one event: deliver a packet, open a stream, or reset a stream."""
    random, sample = network.random, network.random.random()
    if sample < reset_probability and network.endpoints:
        network.reset_stream(random.choice(network.endpoints[-8:]))
    elif sample < 0.3 and network.get_arcs():
        network.open_stream(*random.choice(network.get_arcs()))
    elif senders := network.get_ready_senders():
        # Prefer new streams, so that their packets arrive before those of old ones.
        network.deliver_packet(random.choice(senders[-2:] if random.random() < 0.7 else senders))


@pytest.mark.parametrize("seed", range(4))
def test_frames_arrive_once_and_in_order_despite_stream_resets(seed):
    for trial in range(25):
        network = make_connected_network(seed=100 * seed + trial)
        first, second = network.topology.names
        generation = network.peers[first].generation
        for frame_index in range(100):
            network.send_frame(first, second, frame_index)
            network.send_frame(second, first, frame_index)
            network.advance_clock(0.0)
            for _ in range(8):
                run_random_event(network, reset_probability=0.04)
        network.run_for(8)
        assert (
            network.get_received_frames(first, second)
            == network.get_received_frames(second, first)
            == list(range(100))
        )
        assert {peer.generation for peer in network.peers.values()} == {generation}
        assert not any(link.retransmit_queue for link in network.get_links())


def inject_fault(network):
    random = network.random
    name, edge = random.choice(network.topology.names), random.choice(network.topology.edges)
    match random.choice(["kill", "start", "start", "stop", "block", "unblock", "publish", "wait"]):
        case "kill":
            network.kill_peer(name)
        case "start":
            network.start_peer(name)
        case "stop" if name in network.peers:
            network.shut_down_peer(name)
        case "block":
            network.blocked_edges.add(frozenset(edge))
        case "unblock":
            network.blocked_edges.discard(frozenset(edge))
        case "publish" if name in network.peers:
            network.peers[name].publish_link_state()
        case _:
            network.advance_clock(random.choice([1.0, 7.0, 11.0]))


@pytest.mark.parametrize("topology_name", ["ring", "line", "star", "complete", "random"])
def test_connected_peers_converge_to_one_generation(topology_name):
    for seed in range(20):
        network = FakeNetwork(make_topology(topology_name, 3 + seed % 4, seed), Random(seed))
        for _ in range(40):
            # Often too few events for the membership to converge before the next fault.
            for _ in range(network.random.choice([2, 20, 150])):
                run_random_event(network, reset_probability=0.01)
            inject_fault(network)
        network.run_for(TIMEOUT + 4)
        deadlines = [link.backoff_deadline for link in network.get_links()]
        network.run_for(max(0, max(deadlines, default=0) - network.now) + 2 * TIMEOUT)

        active_names = [
            name for name, peer in network.peers.items() if peer.state == Advertisement.ACTIVE
        ]
        graph = nx.Graph(network.topology.graph.subgraph(active_names))
        graph.remove_edges_from(map(tuple, network.blocked_edges))
        for component in nx.connected_components(graph):
            peers, edges = (
                [network.peers[name] for name in component],
                graph.subgraph(component).edges,
            )
            assert len({peer.generation for peer in peers}) == 1, seed
            for live_topology in (peer.get_live_topology() for peer in peers):
                assert set(live_topology.names) == component, seed
                assert set(map(frozenset, live_topology.edges)) == set(map(frozenset, edges)), seed


@pytest.mark.parametrize("seed", range(10))
def test_frame_of_the_current_generation_is_never_dropped(seed):
    """Each peer sends when a generation starts, as in training, where a lost frame deadlocks."""
    network, generations = make_connected_network("ring", 5, seed), {}

    def send_ready_frames():
        for name, peer in network.peers.items():
            if generations.get(name) != peer.generation:
                generations[name] = peer.generation
                for neighbor in peer.get_live_topology().neighbors(name):
                    network.send_frame(name, neighbor, 0)

    for _ in range(6):
        network.random.choice(list(network.peers.values())).publish_link_state()
        for _ in range(network.random.randrange(12)):
            send_ready_frames()
            run_random_event(network, reset_probability=0)
    send_ready_frames()
    while senders := network.get_ready_senders():
        network.deliver_packet(network.random.choice(senders))
        send_ready_frames()
    assert all(network.get_received_frames(*arc) == [0] for arc in network.get_arcs())


def test_crashed_peer_is_disconnected_exactly_at_the_timeout():
    network = make_connected_network("ring", 4)
    *survivors, last = network.topology.names
    network.kill_peer(last)
    network.run_for(TIMEOUT)
    assert network.peers[survivors[1]].get_live_topology() is network.topology
    network.run_for(2)
    assert network.peers[survivors[1]].get_live_topology().names == tuple(survivors)
    state = network.peers[survivors[0]].links[last].down_state
    assert state.status is LinkStatus.HEARTBEAT_TIMEOUT


def test_shutdown_notice_is_acknowledged_without_a_timeout():
    network = make_connected_network("ring", 4)
    *survivors, last = network.topology.names
    network.shut_down_peer(last)
    network.flush_packets()
    assert network.peers[survivors[1]].get_live_topology().names == tuple(survivors)
    assert network.peers[survivors[0]].links[last].down_state.status is LinkStatus.PEER_SHUTDOWN
    assert not any(link.retransmit_queue for link in network.peers[last].links.values())


def test_lost_shutdown_acknowledgment_is_recovered_on_reconnect():
    network = make_connected_network()
    first, second = network.topology.names
    network.shut_down_peer(first)
    network.deliver_packet(stream := network.peers[first].links[second].stream)
    stream.remote.queue.clear()
    network.reset_stream(stream)
    network.flush_packets()
    generation = network.peers[second].generation
    assert network.peers[first].links[second].retransmit_queue
    network.open_stream(first, second)
    network.flush_packets()
    assert not network.peers[first].links[second].retransmit_queue
    assert network.peers[second].generation == generation


def test_link_times_out_if_every_stream_breaks_after_the_handshake():
    network = make_connected_network()
    first, second = network.topology.names
    network.reset_stream(network.peers[first].links[second].stream)
    network.flush_packets()
    for _ in range(int(TIMEOUT) + 1):
        network.open_stream(first, second)
        for endpoint in network.endpoints[-2:]:
            network.deliver_packet(endpoint)
        network.advance_clock()
        network.endpoints[-1].queue.clear()
        network.endpoints[-2].queue.clear()
        network.reset_stream(network.endpoints[-1])
        network.flush_packets()
    assert network.peers[first].get_live_topology().names == (first,)


def test_incomplete_handshake_starts_no_generation():
    network = FakeNetwork(make_topology("line", 2), Random(0))
    first, second = network.topology.names
    generation = network.peers[second].generation
    for _ in range(3):
        network.open_stream(first, second)
        network.deliver_packet(network.endpoints[-2])
        network.advance_clock(TIMEOUT + 1)
    assert network.peers[second].generation == generation


def test_flapping_link_backs_off_exponentially():
    network = make_connected_network()
    first, second = network.topology.names
    peer = network.peers[first]

    def measure_backoff():
        peer.disconnect(second, link_state.SESSION_RESET, start_time := network.now)
        while not peer.links[second].up:
            network.run_for(2)
        return (network.now - start_time) // TIMEOUT

    backoffs = [measure_backoff() for _ in range(8)]
    assert backoffs == [0, 0, 1, 3, 7, 15, 31, 31]
    network.run_for(7 * TIMEOUT)
    assert measure_backoff() == 0


def make_update(**fields):
    advertisement = Advertisement(version=99, **fields)
    return Packet(link_state_update=LinkStateUpdate(advertisements=[advertisement]))


@pytest.mark.parametrize(
    ("packet", "expected_detail"),
    [
        (Packet(), "malformed"),
        (Packet(received_count=99), "received_count 99"),
        (Packet(chunk=Chunk(frame_bytes=4, data=bytes(400))), "oversized"),
        (make_update(name="unknown"), "not in the graph"),
        (make_update(name="worker-1", neighbors=["worker-0"] * 1000), "not in the graph"),
    ],
)
def test_invalid_packet_closes_the_link(packet, expected_detail):
    network = make_connected_network()
    first, second = network.topology.names
    network.peers[first].receive(second, packet, packet.ByteSize(), network.now)
    state = network.peers[first].links[second].down_state
    assert state.status is LinkStatus.PROTOCOL_ERROR
    assert expected_detail in state.detail
    assert network.peers[first].get_live_topology().names == (first,)


@pytest.mark.parametrize(("remote_version", "outdated_peer"), [(1, "worker-1"), (99, "worker-0")])
def test_protocol_version_mismatch_is_reported_before_config(remote_version, outdated_peer):
    topology = make_topology("line", 2)
    local, remote = (
        MembershipProtocol(name, topology, {"algorithm": name}, 1, lambda: 1)
        for name in topology.names
    )
    handshake = remote.make_handshake(local.name)
    handshake.protocol_version = remote_version
    mismatch = local.find_config_mismatch(handshake)
    assert mismatch.startswith(f"protocol version is {PROTOCOL_VERSION} on worker-0")
    assert f"{remote_version} on worker-1" in mismatch
    assert f"upgrade flower_dsgdam on {outdated_peer}" in mismatch
