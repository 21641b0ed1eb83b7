"""What the server receives from the nodes."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto
from torch.testing import assert_close

from flower_dsgdam import SmoothedDSGDAM, make_client_app
from flower_dsgdam.flower import client
from flower_dsgdam.flower.messages import RECORD_KEY, TrainReply, parse_payload, read_tensors
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.storage.checkpoint_schema import METHOD_STATE_PREFIX
from tests.support.grids import make_deployment_grid

OPTIONS = {"problem": "quadratic", "skew": 3.0, "noise": 1.0, "step-size": 0.02}
FLOAT_DTYPES = (np.float16, np.float32, np.float64)


def decode_numbers(value):
    """Yield every number in a record or value, including those encoded as text or bytes."""
    if isinstance(value, Array):
        yield from value.numpy().ravel().tolist()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key != "seconds":  # A duration varies between runs, and could match by chance.
                yield from decode_numbers(item)
    elif isinstance(value, list):
        for item in value:
            yield from decode_numbers(item)
    elif isinstance(value, bytes):
        for dtype in FLOAT_DTYPES:
            yield from np.frombuffer(value, dtype, len(value) // dtype().itemsize).tolist()
    elif isinstance(value, str):
        yield from decode_text(value)
    elif value is not None:
        yield float(value)


def decode_text(text):
    try:
        yield from decode_numbers(json.loads(text))
    except ValueError:
        yield from map(float, re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", text))
    for decode in (bytes.fromhex, lambda text: base64.b64decode(text, validate=True)):
        with suppress(ValueError):
            yield from decode_numbers(decode(text))


def find_leaks(secret_pairs, contents):
    """The pairs with one value sent at float32 precision, or both in a row at float16 precision."""
    sent = np.array([number for content in contents for number in decode_numbers(content)])
    first, second = secret_pairs[:, :1], secret_pairs[:, 1:]
    is_exact = np.isclose(sent, first, 1e-6, 0) | np.isclose(sent, second, 1e-6, 0)
    is_rounded = np.isclose(sent[:-1], first, 1e-3, 0) & np.isclose(sent[1:], second, 1e-3, 0)
    return secret_pairs[is_exact.any(axis=1) | is_rounded.any(axis=1)].tolist()


def serialize_messages(messages):
    return b"".join(message_to_proto(message).SerializeToString() for message in messages)


@pytest.mark.parametrize(
    "encode",
    [
        pytest.param(lambda values: ArrayRecord([values.astype(np.float64)]), id="float64"),
        pytest.param(lambda values: ArrayRecord([values.astype(np.float16)]), id="float16"),
        pytest.param(lambda values: ArrayRecord([values[::-1].copy()]), id="reversed"),
        pytest.param(lambda values: MetricRecord({"x": values.tolist()}), id="metrics"),
        pytest.param(lambda values: ConfigRecord({"x": values.tobytes()}), id="bytes"),
        pytest.param(lambda values: ConfigRecord({"x": values.tobytes().hex()}), id="hex"),
        pytest.param(lambda values: ConfigRecord({"x": f"x is {values.round(5)}."}), id="text"),
        pytest.param(
            lambda values: ConfigRecord(
                {"json": json.dumps({"x": [base64.b64encode(values).decode()]})}
            ),
            id="base64 in JSON",
        ),
    ],
)
def test_find_leaks_detects_reencoded_values(encode):
    pairs = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
    assert find_leaks(pairs, [RecordDict({"leak": encode(pairs[1])})]) == [pairs[1].tolist()]


def test_replies_contain_only_the_average_and_no_worker_state(make_grid, monkeypatch):
    states_by_step, run = defaultdict(list), Peer.run

    def run_and_record_state(peer, target_step):
        result = run(peer, target_step)
        states_by_step[target_step].append(peer.trainer.state_dict().copy().tensors)
        return result

    monkeypatch.setattr(Peer, "run", run_and_record_state)
    grid, strategy = make_grid(make_client_app(), 3), SmoothedDSGDAM(steps=20, **OPTIONS)
    strategy.start(grid, num_rounds=2)
    contents = [message.content for message in grid.replies]

    # x, y, x̂, ŷ, p, q and the gradient estimates, of each node after each round.
    assert {step: len(states) for step, states in states_by_step.items()} == {10: 3, 20: 3}
    pairs = np.concatenate(
        [
            tensor.numpy().reshape(-1, 2)
            for states in states_by_step.values()
            for state in states
            for key, tensor in state.items()
            if key.startswith(METHOD_STATE_PREFIX)
        ]
    )
    pairs = pairs[pairs.all(axis=1)]
    assert len(pairs) > 100
    # The array records hold the average, which is close to each worker's x and y. They are
    # compared with the exact average below.
    assert find_leaks(pairs, [content.config_records for content in contents]) == []
    serialized = serialize_messages(grid.replies)
    assert not [pair for pair in pairs if pair.tobytes() in serialized]

    train_reply_count = 0
    for content in contents:
        if not (content and isinstance(reply := parse_payload(content), TrainReply)):
            assert set(content) == set(content.config_records) <= {RECORD_KEY}
            continue
        train_reply_count += 1
        assert set(content) == {RECORD_KEY, "arrays", "dual"}
        tensors = read_tensors(content, "arrays") | read_tensors(content, "dual")
        assert list(tensors) == list(strategy.run.weights | strategy.run.dual)
        parameters = [state["points"] for state in states_by_step[reply.summary.step_count]]
        average = torch.cat([tensor.flatten() for tensor in tensors.values()])
        assert_close(average, torch.cat(parameters).mean(dim=0))
        assert not any(torch.allclose(average, row, atol=1e-4) for row in parameters)
    assert train_reply_count == 2 * 3


def test_replies_contain_no_private_key(make_grid, monkeypatch):
    key_pairs, make_key = [], client.make_key

    def make_and_record_key():
        key_pairs.append(key_pair := make_key())
        return key_pair

    monkeypatch.setattr(client, "make_key", make_and_record_key)
    grid = make_grid(make_client_app(), 3)
    SmoothedDSGDAM(steps=20, **OPTIONS).start(grid, num_rounds=2)

    serialized = serialize_messages(grid.replies)
    assert len(key_pairs) == 3
    for private_key, public_key in key_pairs:
        assert public_key.splitlines()[1] in serialized
        assert private_key.splitlines()[2] not in serialized
        assert base64.b64decode(private_key.splitlines()[2]) not in serialized


def test_message_count_is_independent_of_steps(make_grid):
    counts = []
    for steps in (4, 400):
        grid = make_grid(make_client_app(), 2)
        SmoothedDSGDAM(steps=steps, **OPTIONS).start(grid, num_rounds=2)
        counts.append((len(grid.replies), len(grid.requests)))
    assert counts[0] == counts[1]
    assert max(counts[0]) <= 2 * (1 + 2 * 2)


def test_deployed_node_deletes_key_and_state_after_run():
    grid = make_deployment_grid(make_client_app(), 2)
    SmoothedDSGDAM(steps=4, **OPTIONS).start(grid, num_rounds=2)
    assert [list(context.state) for context in grid.contexts.values()] == [[], []]
