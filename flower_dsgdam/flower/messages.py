"""The messages between the server and the nodes: a JSON payload, and optional `ArrayRecord`s."""

import threading
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, TypeAdapter
from torch import Tensor

from flower_dsgdam.distributed.reduction import ReductionPayload
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.storage.metrics_log import MetricsRecord
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.summary import RunSummary
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.run_spec import RunSpec

PROTOCOL = 2
RECORD_KEY = "flower-dsgdam"

REGISTER = "query.dsgdam"
TRAIN = "train.dsgdam"
SUBMIT, COLLECT = "train.dsgdam_submit", "train.dsgdam_collect"
"""`TRAIN` in two phases, for simulated peers: none can finish a round before all have started."""

_DECODE_LOCK = threading.Lock()
"""NumPy parses an array's header with `ast`, which is not thread-safe on Python 3.11.7."""


class _Payload(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    @classmethod
    def from_record_dict(cls, content: RecordDict) -> Self:
        """For a point in the protocol at which only this payload type can arrive."""
        payload = parse_payload(content)
        assert isinstance(payload, cls)
        return payload

    def to_record_dict(self, **array_records: ArrayRecord) -> RecordDict:
        record = ConfigRecord({"protocol": PROTOCOL, "json": self.model_dump_json()})
        return RecordDict({RECORD_KEY: record, **array_records})


class RegistrationRequest(_Payload):
    """Server to node, once per run."""

    kind: Literal["registration_request"] = "registration_request"
    socket_directory: str | None
    """The directory of the background workers' sockets. None under the deployment runtime."""


class RegistrationReply(_Payload):
    """Node to server, once per run. Every field but `public_key` comes from the node config."""

    kind: Literal["registration_reply"] = "registration_reply"
    public_key: str
    name: str | None
    address: str | None
    has_local_data: bool
    partition_id: int | None
    num_partitions: int | None


class TrainRequest(_Payload):
    """Server to node, once per round. In round 1, the record `arrays` holds the initial model."""

    kind: Literal["train_request"] = "train_request"
    session_id: str
    server_round: int = 0
    target_step: int = 0
    """The step at which the round ends."""
    worker_name: str
    options: dict[str, Any]
    topology_json: str
    failed_workers: list[str] = []
    bind_address: str | None
    """None under the deployment runtime, where it comes from the node config."""
    neighbor_addresses: dict[str, str]
    """By worker name, for the neighbors that accept connections."""
    certificate: str
    root_certificate: str


class TrainReply(_Payload):
    """Node to server, once per round. The records `arrays` and `dual` hold the workers' average."""

    kind: Literal["train_reply"] = "train_reply"
    summary: Annotated[
        RunSummary, PlainValidator(RunSummary.from_stored), PlainSerializer(RunSummary.to_stored)
    ]
    metrics_records: list[MetricsRecord]
    metric_specs: list[MetricSpec]
    model_metadata: dict[str, Any] | None
    """What `predict` needs besides the weights. None if the round produced no model."""
    inactive_workers: list[str]
    objects: dict[str, str]
    """A description of each option that the node overrode, for the markers of `settings.toml`."""
    handshake_config: dict[str, str]
    """For the server to compare, if the method has no peer handshake. Otherwise empty."""

    @property
    def active_worker_count(self) -> int:
        """The number of workers whose models were averaged."""
        return self.summary.worker_count - len(self.inactive_workers)

    @classmethod
    def build_content(
        cls,
        spec: RunSpec,
        result: RunResult,
        metrics_records: list[MetricsRecord],
        inactive_workers: list[str],
    ) -> RecordDict:
        model, dual = result.model, result.dual
        objects = {key: text for key, text in spec.objects.items() if key != "topology"}
        if spec.data_config and spec.data_config.is_local:
            objects["data"] = "local to each node"
        handshake_config = spec.get_handshake_config("") if spec.method.uses_global_average else {}
        reply = cls.model_construct(
            summary=result.summary,
            metrics_records=metrics_records,
            metric_specs=list(spec.problem.metric_specs),
            model_metadata=model.metadata if model else None,
            inactive_workers=inactive_workers,
            objects=objects,
            handshake_config=handshake_config,
        )
        if not model or not dual:
            return reply.to_record_dict()
        return reply.to_record_dict(
            arrays=to_array_record(model.tensors), dual=to_array_record(dual.tensors)
        )

    def to_run_result(self, content: RecordDict) -> RunResult:
        if self.model_metadata is None:
            return RunResult(self.summary)
        model, dual = (read_tensors(content, key) for key in ("arrays", "dual"))
        return RunResult(self.summary, TensorFile(model, self.model_metadata), TensorFile(dual, {}))


class ReductionMessage(_Payload):
    """An all-reduce through the server: one node's input, or the result over all nodes."""

    kind: Literal["reduction"] = "reduction"
    objects: dict[str, Any]

    @classmethod
    def build_content(cls, reduction: ReductionPayload) -> RecordDict:
        sums, maxima = (
            ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})
            for arrays in (reduction.sums, reduction.maxima)
        )
        return cls(objects=reduction.objects).to_record_dict(sums=sums, maxima=maxima)

    def to_reduction_payload(self, content: RecordDict) -> ReductionPayload:
        sums, maxima = (_read_arrays(content, key) for key in ("sums", "maxima"))
        return ReductionPayload(sums, maxima, self.objects)


class MembershipChange(_Payload):
    """Sent instead of a `ReductionMessage`, in either direction, to start a new generation."""

    kind: Literal["membership_change"] = "membership_change"
    failed_workers: list[str] = []
    """Set by the server only."""


class StateLostReply(_Payload):
    """Node to server, instead of any reply: the node has no state for this run, as on a restart."""

    kind: Literal["state_lost"] = "state_lost"


class ErrorReply(_Payload):
    """Node to server, instead of any reply."""

    kind: Literal["error"] = "error"
    node_id: int
    """The node that raised. In a simulation, another node may deliver the reply."""
    reason: str
    is_input_error: bool

    @classmethod
    def from_exception(cls, error: Exception, node_id: int) -> Self:
        is_expected = isinstance(error, InputError | RunError)
        reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        return cls(node_id=node_id, reason=reason, is_input_error=isinstance(error, InputError))


Payload = (
    RegistrationRequest
    | RegistrationReply
    | TrainRequest
    | TrainReply
    | ReductionMessage
    | MembershipChange
    | StateLostReply
    | ErrorReply
)
_PAYLOAD_ADAPTER: TypeAdapter[Payload] = TypeAdapter(
    Annotated[Payload, Field(discriminator="kind")]
)


def parse_payload(content: RecordDict) -> Payload:
    record = content.config_records[RECORD_KEY]
    if (protocol := record["protocol"]) != PROTOCOL:
        raise InputError(
            f"The message protocol must be version {PROTOCOL}, got {protocol!r}; install the same "
            "version of flower_dsgdam on the server and on every node."
        )
    return _PAYLOAD_ADAPTER.validate_json(str(record["json"]))


def to_array_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return ArrayRecord(dict(tensors))


def read_tensors(records: RecordDict, key: str) -> dict[str, Tensor]:
    """The tensors of the `ArrayRecord` at `key`. Empty if there is no such record."""
    return {name: torch.from_numpy(array) for name, array in _read_arrays(records, key).items()}


def _read_arrays(records: RecordDict, key: str) -> dict[str, NDArray[Any]]:
    record = records.array_records.get(key, ArrayRecord())
    with _DECODE_LOCK:
        return {name: array.numpy() for name, array in record.items()}
