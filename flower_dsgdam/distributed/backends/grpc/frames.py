"""Splitting frames into chunks, and validating incoming frames."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from flower_dsgdam.distributed.backends.grpc.link import (
    CHUNK_BYTES,
    ProtocolError,
    compute_data_bytes,
)
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Chunk, Packet
from flower_dsgdam.distributed.reduction import ReductionPayload

MAX_OBJECT_BYTES = 1 << 26
NON_FINITE_MESSAGE = "it sent values that are not finite"


def split_frame(
    frame: memoryview, generation: int, frame_index: int, sync_step: int
) -> Iterator[bytes]:
    """The serialized packets of a frame. They are the same for every neighbor."""
    frame_bytes = len(frame)
    for offset in range(0, frame_bytes or 1, CHUNK_BYTES):
        packet = Packet()
        chunk = packet.chunk
        chunk.generation, chunk.frame_index, chunk.sync_step = generation, frame_index, sync_step
        chunk.frame_bytes, chunk.offset = frame_bytes, offset
        chunk.data = frame[offset : offset + CHUNK_BYTES].tobytes()
        yield packet.SerializeToString()


def receive_chunks(
    receive_chunk: Callable[[], Chunk], frame_index: int, sizes: range
) -> Iterator[tuple[int, bytes]]:
    """The offset and data of each chunk of a frame, whose size in bytes must be in `sizes`."""
    offset, frame_bytes = 0, None
    while offset != frame_bytes:
        chunk = receive_chunk()
        if chunk.frame_index != frame_index:
            raise ProtocolError(f"it sent frame_index {chunk.frame_index}, expected {frame_index}")
        frame_bytes = chunk.frame_bytes if frame_bytes is None else frame_bytes
        if frame_bytes not in sizes:
            expected_size = sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
            raise ProtocolError(f"it sent frame_bytes {frame_bytes}, expected {expected_size}")
        data = chunk.data
        actual = (chunk.frame_bytes, chunk.offset, len(data))
        if actual != (expected := (frame_bytes, offset, compute_data_bytes(chunk))):
            raise ProtocolError(
                f"it sent a truncated frame: (frame_bytes, offset, data length) is {actual}, "
                f"expected {expected}"
            )
        yield offset, data
        offset += len(data)


def decode_floats(data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    values = np.frombuffer(data, dtype)
    if not np.isfinite(values).all():
        raise ProtocolError(NON_FINITE_MESSAGE)
    return values


def serialize_payload(payload: ReductionPayload) -> bytes:
    arrays = {f"sum {key}": np.asarray(array, order="C") for key, array in payload.sums.items()}
    arrays |= {f"max {key}": np.asarray(array, order="C") for key, array in payload.maxima.items()}
    objects = np.frombuffer(json.dumps(payload.objects).encode(), np.uint8)
    return safetensors.numpy.save(arrays | {"objects": objects})


def get_payload_size_range(like: ReductionPayload) -> range:
    """The valid sizes of a serialized payload whose arrays have the layout of `like`."""
    array_bytes = sum(array.nbytes for array in (*like.sums.values(), *like.maxima.values()))
    return range(array_bytes, array_bytes + MAX_OBJECT_BYTES)


def deserialize_payload(frame: bytes, like: ReductionPayload) -> ReductionPayload:
    """Raises `ProtocolError` unless the arrays are finite and have the layout of `like`."""
    try:
        arrays = safetensors.numpy.load(frame)
        sums = {key: arrays.pop(f"sum {key}") for key in like.sums}
        maxima = {key: arrays.pop(f"max {key}") for key in like.maxima}
        payload = ReductionPayload(sums, maxima, json.loads(arrays.pop("objects").tobytes()))
    except (SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
        raise ProtocolError("it sent a malformed reduction payload") from error
    if arrays or not isinstance(payload.objects, dict) or _get_layout(payload) != _get_layout(like):
        raise ProtocolError("it sent a reduction payload with unexpected keys, shapes or dtypes")
    if not payload.is_finite():
        raise ProtocolError(NON_FINITE_MESSAGE)
    return payload


def _get_layout(payload: ReductionPayload) -> list[tuple[Any, ...]]:
    arrays = (*payload.sums.values(), *payload.maxima.values())
    return [(array.shape, array.dtype) for array in arrays]
