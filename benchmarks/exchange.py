"""Two peer processes exchange and mix a frame, against a bare gRPC stream with the same TLS."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from queue import SimpleQueue

import torch

from benchmarks.timing import (
    BenchmarkResult,
    Repeat,
    make_overhead_result,
    make_repeat,
    print_results,
    time_interleaved,
)
from flower_dsgdam.distributed.backends.grpc.backend import GrpcBackend, PeerEndpoint, Timeouts
from flower_dsgdam.distributed.backends.grpc.endpoints import SERVICE, open_channel, start_server
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.topology import make_topology
from tests.support.peers import make_endpoints

TOPOLOGY = make_topology("line", 2, 0)
BARE_CHUNK_BYTES = 1 << 20
CASES = {"1.5 kB": (1512, 2000, 2.5), "1 MB": (10**6, 50, None), "134 MB": (134 * 10**6, 2, 1.5)}
"""The frame's bytes, the exchanges per round, and the target ratio."""


@contextmanager
def open_bare_stream(endpoint: PeerEndpoint) -> Iterator[tuple[SimpleQueue, Iterator[bytes]]]:
    """Yields the send queue and the incoming messages. The peer with the smaller name connects."""
    outgoing, streams = SimpleQueue(), SimpleQueue()

    def handle_stream(incoming: Iterator[bytes], context: object) -> Iterator[bytes]:
        streams.put(incoming)
        return iter(outgoing.get, None)

    ((neighbor, address),) = endpoint.addresses.items()
    server = start_server(endpoint.bind_address, endpoint.credentials, handle_stream, dict)
    with open_channel(address, neighbor, endpoint.credentials) as channel:
        if endpoint.name < neighbor:
            call = channel.stream_stream(f"/{SERVICE}/Talk")
            streams.put(call(iter(outgoing.get, None), wait_for_ready=True))
        yield outgoing, (incoming := streams.get())
        outgoing.put(None)
        list(incoming)
    server.stop(1).wait()


def exchange_frames(outgoing: SimpleQueue, incoming: Iterator[bytes], frame_bytes: int) -> Repeat:
    """Sends preallocated bytes, and discards the received ones."""
    chunks = [
        bytes(min(BARE_CHUNK_BYTES, frame_bytes - start))
        for start in range(0, frame_bytes, BARE_CHUNK_BYTES)
    ]

    def exchange_once() -> None:
        for chunk in chunks:
            outgoing.put(chunk)
        for _ in chunks:
            next(incoming)

    return make_repeat(exchange_once)


def run_endpoint(endpoint: PeerEndpoint, bare_endpoint: PeerEndpoint) -> list[BenchmarkResult]:
    torch.set_num_threads(1)
    backend, results = GrpcBackend(endpoint, TOPOLOGY, {}, Timeouts(60, 120)), []
    gossip = GroupGossip(backend.join_group(0), Counters())
    with open_bare_stream(bare_endpoint) as stream:
        for name, (frame_bytes, count, target) in CASES.items():
            values, out = torch.randn(2, 1, frame_bytes // 4)
            mix = make_repeat(lambda values=values, out=out: gossip.start(values, out).wait())
            times = time_interleaved([mix, exchange_frames(*stream, frame_bytes)], [count, count])
            label = f"two peers exchange and mix {name}, against a bare gRPC stream"
            results.append(make_overhead_result(label, *times, "ms", target))
    backend.shutdown(finished=True)
    return results


def run_benchmark() -> list[BenchmarkResult]:
    endpoints, bare_endpoints = (make_endpoints(TOPOLOGY).values() for _ in range(2))
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return list(pool.map(run_endpoint, endpoints, bare_endpoints))[0]  # noqa: RUF015


if __name__ == "__main__":
    print_results(run_benchmark())
