from pathlib import Path

import numpy as np
import pytest
from grpc_tools import protoc
from hypothesis import given
from hypothesis import strategies as st

import flower_dsgdam
from flower_dsgdam.distributed.backends.grpc import frames
from flower_dsgdam.distributed.backends.grpc.connection_manager import parse_packet
from flower_dsgdam.distributed.backends.grpc.link import CHUNK_BYTES, ProtocolError
from flower_dsgdam.distributed.backends.grpc.membership import MAX_HEADER_BYTES
from flower_dsgdam.distributed.backends.grpc.peer_pb2 import Packet
from flower_dsgdam.distributed.reduction import ReductionPayload

SIZES = st.sampled_from([0, 1, 1500, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 4])
PAYLOAD = ReductionPayload(
    {"a": np.arange(3.0), "n": np.array(2)}, {"m": np.ones((2, 0))}, {"é": [1, None]}
)


def make_chunks(frame, frame_index=7):
    return [
        parse_packet(serialized).chunk
        for serialized in frames.split_frame(memoryview(frame), 1, frame_index, 0)
    ]


def receive_frame(chunks, size):
    queue = iter([*chunks, *make_chunks(b"next", frame_index=8)])
    return b"".join(
        data for _, data in frames.receive_chunks(queue.__next__, 7, range(size, size + 1))
    )


@given(SIZES, st.integers(0, 99))
def test_frame_round_trip(size, seed):
    frame = np.random.default_rng(seed).bytes(size)
    assert receive_frame(make_chunks(frame), size) == frame


def test_largest_header_fits_max_header_bytes():
    (serialized,) = frames.split_frame(
        memoryview(bytes(CHUNK_BYTES)), 2**64 - 1, 2**64 - 1, 2**64 - 1
    )
    assert len(serialized) <= CHUNK_BYTES + MAX_HEADER_BYTES


@given(SIZES, st.data())
def test_changed_chunk_header_or_length_is_rejected(size, data):
    chunks = make_chunks(bytes(size))
    chunk = data.draw(st.sampled_from(chunks))
    field = data.draw(st.sampled_from(["frame_index", "frame_bytes", "offset", "data"]))
    if field == "data":
        length = data.draw(
            st.integers(0, CHUNK_BYTES + 1).filter(lambda length: length != len(chunk.data))
        )
        chunk.data = bytes(length)
    else:
        setattr(chunk, field, getattr(chunk, field) ^ data.draw(st.integers(1, 2**64 - 1)))
    with pytest.raises(ProtocolError):
        receive_frame(chunks, size)


@pytest.mark.parametrize("order", [[0, 2], [0, 1], [0, 0, 1, 2], [1, 0, 2]])
def test_missing_duplicate_or_reordered_chunk_is_rejected(order):
    chunks = make_chunks(bytes(size := 2 * CHUNK_BYTES + 4))
    with pytest.raises(ProtocolError):
        receive_frame([chunks[index] for index in order], size)


@given(st.sampled_from([np.nan, np.inf, -np.inf]), st.integers(0, 9), st.sampled_from("fd"))
def test_non_finite_value_is_rejected(non_finite, index, dtype):
    values = np.ones(10, dtype)
    values[index] = non_finite
    with pytest.raises(ProtocolError, match="not finite"):
        frames.decode_floats(values.tobytes(), values.dtype)
    with pytest.raises(ProtocolError, match="not finite"):
        frames.deserialize_payload(
            frames.serialize_payload(ReductionPayload({"v": values})),
            ReductionPayload({"v": values}),
        )


def test_payload_round_trip():
    restored = frames.deserialize_payload(serialized := frames.serialize_payload(PAYLOAD), PAYLOAD)
    np.testing.assert_equal(vars(restored), vars(PAYLOAD))
    assert len(serialized) in frames.get_payload_size_range(PAYLOAD)


@pytest.mark.parametrize(
    "sums",
    [
        {"a": np.arange(4.0), "n": np.array(2)},
        {"a": np.arange(3), "n": np.array(2)},
        {"a": np.arange(3.0)},
        PAYLOAD.sums | {"extra": np.ones(1)},
    ],
)
def test_payload_with_another_layout_is_rejected(sums):
    with pytest.raises(ProtocolError):
        frames.deserialize_payload(
            frames.serialize_payload(ReductionPayload(sums, PAYLOAD.maxima)), PAYLOAD
        )


def test_corrupt_payload_is_rejected_or_keeps_its_layout():
    random, serialized, rejected_count = (
        np.random.default_rng(0),
        frames.serialize_payload(PAYLOAD),
        0,
    )
    for _ in range(3000):
        corrupted = bytearray(
            serialized[: random.choice([len(serialized), random.integers(1, len(serialized))])]
        )
        corrupted[random.integers(len(corrupted))] = random.integers(256)
        try:
            assert frames.deserialize_payload(bytes(corrupted), PAYLOAD).sums["a"].shape == (3,)
        except ProtocolError:
            rejected_count += 1
    assert rejected_count > 2000


@given(st.binary(max_size=64))
def test_parse_packet_accepts_any_bytes(serialized):
    assert isinstance(parse_packet(serialized), Packet)


def test_generated_code_matches_the_proto_file(tmp_path):
    root, proto = (
        Path(flower_dsgdam.__file__).parents[1],
        "flower_dsgdam/distributed/backends/grpc/peer",
    )
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    assert protoc.main(["protoc", f"-I{root}", *outputs, f"{root}/{proto}.proto"]) == 0

    def read_definitions(path):
        """A newer protoc changes the preamble, but not the descriptor or the fields."""
        markers = ("AddSerializedFile", "__slots__", "class ")
        return [
            line
            for line in path.read_text().splitlines()
            if any(marker in line for marker in markers)
        ]

    for name in (f"{proto}_pb2.py", f"{proto}_pb2.pyi"):
        assert read_definitions(root / name) == read_definitions(tmp_path / name) != []
