"""The state that a node keeps between messages, in `Context.state`, which stays on the node."""

import json
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict

from flower_dsgdam.flower.messages import RECORD_KEY, read_tensors, to_array_record
from flower_dsgdam.storage.tensor_file import TensorFile

_REGISTRATION_KEY = f"{RECORD_KEY}.registration"
_SNAPSHOT_TENSORS_KEY = f"{RECORD_KEY}.snapshot-tensors"
_SNAPSHOT_METADATA_KEY = f"{RECORD_KEY}.snapshot-metadata"
_MESSAGE_LOG_PREFIX = f"{RECORD_KEY}.message-log."


class NodeState:
    def __init__(self, records: RecordDict) -> None:
        self._records = records

    def register(self, private_key: bytes, socket_directory: str | None) -> None:
        """Also deletes the records of a previous run, since `Context.state` outlives a run."""
        self.clear()
        self._records[_REGISTRATION_KEY] = ConfigRecord(
            {"private-key": private_key, "socket-directory": socket_directory or ""}
        )

    @property
    def is_registered(self) -> bool:
        return _REGISTRATION_KEY in self._records

    @property
    def private_key(self) -> bytes:
        key = self._records.config_records[_REGISTRATION_KEY]["private-key"]
        assert isinstance(key, bytes)
        return key

    @property
    def socket_directory(self) -> Path | None:
        """None under the deployment runtime."""
        path = str(self._records.config_records[_REGISTRATION_KEY]["socket-directory"])
        return Path(path) if path else None

    def save_snapshot(self, snapshot: TensorFile) -> None:
        metadata = ConfigRecord({"json": json.dumps(snapshot.metadata)})
        self._records[_SNAPSHOT_TENSORS_KEY] = to_array_record(snapshot.tensors)
        self._records[_SNAPSHOT_METADATA_KEY] = metadata

    def load_snapshot(self) -> TensorFile | None:
        if _SNAPSHOT_METADATA_KEY not in self._records:
            return None
        metadata = json.loads(str(self._records.config_records[_SNAPSHOT_METADATA_KEY]["json"]))
        return TensorFile(read_tensors(self._records, _SNAPSHOT_TENSORS_KEY), metadata)

    def append_message(self, content: RecordDict) -> list[RecordDict]:
        """Add `content` to the message log, and return the complete log."""
        contents: dict[int, RecordDict] = {}
        for log_key, record in self._records.items():
            if log_key.startswith(_MESSAGE_LOG_PREFIX):
                index, key = log_key.removeprefix(_MESSAGE_LOG_PREFIX).split(".", 1)
                contents.setdefault(int(index), RecordDict())[key] = record
        for key, record in content.items():
            self._records[f"{_MESSAGE_LOG_PREFIX}{len(contents)}.{key}"] = record
        return [*(contents[index] for index in sorted(contents)), content]

    def clear_message_log(self) -> None:
        self._delete_records(_MESSAGE_LOG_PREFIX)

    def clear(self) -> None:
        self._delete_records(RECORD_KEY)

    def _delete_records(self, prefix: str) -> None:
        for key in [key for key in self._records if key.startswith(prefix)]:
            del self._records[key]
