"""One peer's group for one generation: neighbor exchanges, and reductions along a spanning tree."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from flower_dsgdam.distributed.backends.grpc import frames
from flower_dsgdam.distributed.backends.grpc.connection_manager import ConnectionManager
from flower_dsgdam.distributed.backends.grpc.link import CHUNK_BYTES, ProtocolError
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Chunk
from flower_dsgdam.distributed.gossip import Work
from flower_dsgdam.distributed.group import (
    EncodedValues,
    MembershipChangedError,
    NonFiniteError,
    round_mixing_weight,
)
from flower_dsgdam.distributed.reduction import PayloadGroup, ReductionPayload
from flower_dsgdam.topology import Topology


class _PendingWork:
    def __init__(self, finish: Callable[[], Tensor]) -> None:
        self._finish = finish

    def wait(self) -> Tensor:
        return self._finish()


class GrpcGroup(PayloadGroup):
    """Sums run in worker order, so the order of arrival never changes a result."""

    def __init__(self, connections: ConnectionManager, generation: int, topology: Topology) -> None:
        name = connections.name
        super().__init__(topology, (name,), rank=topology.index(name))
        self._connections, self._generation, self._frame_index = connections, generation, 0
        self._neighbors = topology.neighbors(name)
        self._weights: dict[str, float] = {}
        tree = list(nx.bfs_edges(topology.graph, topology.names[0], sort_neighbors=sorted))
        self._parent = next((parent for parent, child in tree if child == name), None)
        self._children = [child for parent, child in tree if parent == name]

    def exchange_ready_frames(self) -> None:
        """Exchange empty frames, which ends the rendezvous of neighbors that are still waiting."""
        self._send_frame(self._neighbors, memoryview(b""))
        for neighbor in self._neighbors:
            with self._disconnect_on_protocol_error(neighbor):
                self._receive_frame(neighbor, range(1))

    def check_membership(self, step: int) -> None:
        if self._connections.generation != self._generation:
            raise MembershipChangedError

    def _get_propagation_hops(self) -> int:
        return self.topology.diameter_upper_bound + 1

    def neighbor_exchange(
        self, values: Tensor, out: Tensor, encoded: EncodedValues | None = None
    ) -> Work:
        self._frame_index += 1
        self._weights = self._weights or {
            name: float(round_mixing_weight(weight, out))
            for name, weight in self._neighbors.items()
        }
        self_weight = -sum(self._weights.values())
        if encoded is not None:
            if not encoded.is_finite(encoded.data):
                raise NonFiniteError
            self._send_frame(self._neighbors, _copy_to_host(encoded.data).numpy().reshape(-1).data)
            torch.mul(values, self_weight, out=out)
            return _PendingWork(partial(self._add_encoded_neighbors, encoded, out))

        sent = _copy_to_host(values).numpy().reshape(-1)
        # On a GPU, the host mixes the frames while the device computes the gradients.
        host_out = out if out.is_cpu else _allocate_pinned(out)
        total, chunk_size = host_out.numpy().reshape(-1), CHUNK_BYTES // sent.itemsize
        # A chunk at a time, so that each is read from memory once, and the first is sent at once.
        packets = self._split_frame(sent.data.cast("B"))
        for start, packet in zip(count(0, chunk_size), packets, strict=False):
            if not np.isfinite(chunk := sent[start : start + chunk_size]).all():
                raise NonFiniteError
            self._connections.send(self._generation, self._neighbors, packet, sent.nbytes)
            np.multiply(chunk, self_weight, out=total[start : start + chunk_size])
        return _PendingWork(partial(self._add_neighbors, host_out, out))

    def _add_neighbors(self, host_out: Tensor, out: Tensor) -> Tensor:
        total = host_out.numpy().reshape(-1)
        sizes = range(total.nbytes, total.nbytes + 1)
        for neighbor, weight in self._weights.items():
            with self._disconnect_on_protocol_error(neighbor):
                for offset, data in self._receive_chunks(neighbor, sizes):
                    values = frames.decode_floats(data, total.dtype)
                    destination = total[offset // total.itemsize :][: len(values)]
                    destination += weight * values
        return out if out.is_cpu else out.copy_(host_out, non_blocking=True)

    def _add_encoded_neighbors(self, encoded: EncodedValues, out: Tensor) -> Tensor:
        sizes = range(encoded.data.nbytes, encoded.data.nbytes + 1)
        for neighbor, weight in self._weights.items():
            with self._disconnect_on_protocol_error(neighbor):
                frame = bytearray(self._receive_frame(neighbor, sizes))
                data = torch.frombuffer(frame, dtype=torch.uint8).view_as(encoded.data)
                if not encoded.is_finite(data):
                    raise ProtocolError(frames.NON_FINITE_MESSAGE)
            out.add_(encoded.decode(neighbor, data.to(out.device)), alpha=weight)
        return out

    def _reduce_payload(self, payload: ReductionPayload) -> ReductionPayload:
        self._frame_index += 1
        for child in self._children:
            payload = payload.merge(self._receive_payload(child, payload))
        if self._parent:
            self._send_payload([self._parent], payload)
            payload = self._receive_payload(self._parent, payload)
        self._send_payload(self._children, payload)
        return payload

    def _send_payload(self, neighbors: list[str], payload: ReductionPayload) -> None:
        # A partial sum of finite numbers can overflow.
        if not payload.is_finite():
            raise NonFiniteError
        if neighbors:
            self._send_frame(neighbors, memoryview(frames.serialize_payload(payload)))

    def _receive_payload(self, neighbor: str, like: ReductionPayload) -> ReductionPayload:
        with self._disconnect_on_protocol_error(neighbor):
            frame = self._receive_frame(neighbor, frames.get_payload_size_range(like))
            return frames.deserialize_payload(frame, like)

    def _split_frame(self, frame: memoryview) -> Iterator[bytes]:
        sync_step = self.requested_sync_step or 0
        return frames.split_frame(frame, self._generation, self._frame_index, sync_step)

    def _send_frame(self, neighbors: Iterable[str], frame: memoryview) -> None:
        for packet in self._split_frame(frame):
            self._connections.send(self._generation, neighbors, packet, len(frame))

    def _receive_frame(self, neighbor: str, sizes: range) -> bytes:
        return b"".join(data for _, data in self._receive_chunks(neighbor, sizes))

    def _receive_chunks(self, neighbor: str, sizes: range) -> Iterator[tuple[int, bytes]]:
        return frames.receive_chunks(
            partial(self._receive_chunk, neighbor), self._frame_index, sizes
        )

    def _receive_chunk(self, neighbor: str) -> Chunk:
        chunk = self._connections.receive_chunk(self._generation, neighbor)
        if sync_step := chunk.sync_step:
            self.requested_sync_step = min(sync_step, self.requested_sync_step or sync_step)
        return chunk

    @contextmanager
    def _disconnect_on_protocol_error(self, neighbor: str) -> Iterator[None]:
        try:
            yield
        except ProtocolError as error:
            reason = LinkState(LinkStatus.PROTOCOL_ERROR, str(error))
            self._connections.disconnect(neighbor, reason)
            raise MembershipChangedError from None


def _allocate_pinned(like: Tensor) -> Tensor:
    """Torch caches pinned blocks, and reuses one only after its asynchronous copies have ended."""
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=True)


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else _allocate_pinned(tensor).copy_(tensor)
