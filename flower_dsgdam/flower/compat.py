"""All use of flwr's internals: modules outside its public API, and the text of its errors.

Check this file when upgrading flwr.
"""

from enum import Enum, auto

from flwr.app import Error, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.serverapp import Grid

_NODE_UNAVAILABLE_CODES = (
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.CLIENT_APP_CRASHED,
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
)
_MISSING_HANDLER_TEXT = "function registered with name"
"""From the `ValueError` of `ClientApp.__call__`, which has no error code of its own."""


class ErrorKind(Enum):
    """Why Flower replied with an `Error`."""

    NODE_UNAVAILABLE = auto()
    APP_LOAD_FAILED = auto()
    HANDLER_MISSING = auto()
    OTHER = auto()


def classify_error(error: Error) -> ErrorKind:
    if error.code in _NODE_UNAVAILABLE_CODES:
        return ErrorKind.NODE_UNAVAILABLE
    if error.code == ErrorCode.LOAD_CLIENT_APP_EXCEPTION:
        return ErrorKind.APP_LOAD_FAILED
    if _MISSING_HANDLER_TEXT in (error.reason or ""):
        return ErrorKind.HANDLER_MISSING
    return ErrorKind.OTHER


def is_simulation_grid(grid: Grid) -> bool:
    # Imported here, because a SuperNode imports this module again for every message.
    from flwr.superlink.grid import InMemoryGrid

    return isinstance(grid, InMemoryGrid)


def serialize_records(records: RecordDict) -> bytes:
    return bytes(recorddict_to_proto(records).SerializeToString())


def deserialize_records(data: bytes) -> RecordDict:
    return recorddict_from_proto(RecordDictProto.FromString(data))
