"""`PeerStatus`, and how `StatusClient` converts replies and RPC errors to it."""

import json
from unittest.mock import Mock

import grpc
import pytest

from flower_dsgdam.deployment.status import PeerStatus, StatusClient
from flower_dsgdam.distributed.backends.grpc import endpoints
from flower_dsgdam.runtime.peer_status import PeerState
from flower_dsgdam.storage.summary import RunStatus

UNAVAILABLE, DEADLINE_EXCEEDED = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED
TRAINING_REPLY = {
    "name": "a",
    "terms": {"seed": "0"},
    "links": {"b": "up"},
    "state": "training",
    "step": 3,
    "steps": 9,
    "steps_per_second": None,
    "metrics": {"step": 0, "test_auc": 0.5, "gradient_norm": None},
}


@pytest.fixture
def request_status(monkeypatch):
    """Requests a status from a mock RPC, which returns or raises `outcome`."""

    def request_status(outcome):
        monkeypatch.setattr(endpoints, "get_status", Mock(side_effect=[outcome]))
        return StatusClient({"a": "a.example:7400"}, Mock()).request_status("a")

    return request_status


@pytest.mark.parametrize(
    ("reply", "state", "is_healthy"),
    [
        (TRAINING_REPLY, PeerState.TRAINING, True),
        (TRAINING_REPLY | {"future_key": [1]}, PeerState.TRAINING, True),
        ({"name": "a", "terms": {}, "links": {}}, None, True),
        ({"name": "a", "links": {}, "state": "failed", "reason": "x"}, RunStatus.FAILED, False),
    ],
)
def test_reply_is_typed_and_its_json_is_preserved(request_status, reply, state, is_healthy):
    status = request_status(reply)
    assert status.state is state
    assert status.is_healthy is is_healthy
    assert json.dumps(status.to_stored()) == json.dumps({"answered": True} | reply)


def test_invalid_reply_is_reported_as_the_reason(request_status):
    status = request_status(TRAINING_REPLY | {"state": "unknown"})
    assert status.state is PeerState.UNREACHABLE
    assert "state" in status.reason


@pytest.mark.parametrize(
    ("code", "details", "state", "reason"),
    [
        (UNAVAILABLE, "connect: Connection refused", PeerState.NOT_RUNNING, "a.example:7400"),
        (UNAVAILABLE, "CERTIFICATE_VERIFY_FAILED", PeerState.REFUSED, "certificate"),
        (UNAVAILABLE, "errors resolving a.example", PeerState.UNREACHABLE, "host name"),
        (UNAVAILABLE, "failed; last error: No route", PeerState.UNREACHABLE, "7400: No route"),
        (DEADLINE_EXCEEDED, None, PeerState.UNREACHABLE, "firewalls"),
    ],
)
def test_rpc_error_determines_state_and_reason(request_status, code, details, state, reason):
    error = grpc.RpcError()
    error.code, error.details = lambda: code, lambda: details
    status = request_status(error)
    assert status.state is state
    assert reason in status.reason


def test_failure_json_has_only_answered_state_and_reason():
    status = PeerStatus.from_failure(PeerState.NO_ADDRESS, "x")
    assert status.to_stored() == {"answered": False, "state": "no address", "reason": "x"}
