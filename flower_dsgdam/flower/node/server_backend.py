"""The backend of a method that averages through the server: each all-reduce is a Flower message."""

from collections.abc import Callable, Collection
from contextlib import suppress

from flwr.app import RecordDict
from torch import Tensor

from flower_dsgdam.distributed.gossip import Work
from flower_dsgdam.distributed.group import EncodedValues, MembershipChangedError, WorkerGroup
from flower_dsgdam.distributed.reduction import PayloadGroup, ReductionPayload
from flower_dsgdam.errors import InputError
from flower_dsgdam.flower.messages import MembershipChange, ReductionMessage, parse_payload
from flower_dsgdam.topology import Topology, make_topology


class ServerBackend:
    def __init__(
        self,
        worker_name: str,
        topology: Topology,
        failed_workers: Collection[str],
        send_and_receive: Callable[[RecordDict], RecordDict],
    ) -> None:
        self.topology = topology
        self.local_workers: tuple[str, ...] = (worker_name,)
        self._failed_workers, self._send_and_receive = failed_workers, send_and_receive

    def join_group(self, step: int) -> WorkerGroup:
        if not self._failed_workers:
            return _ServerGroup(self.topology, self)
        # The server connects all live workers, so any connected graph on them is equivalent.
        live_workers = [name for name in self.topology.names if name not in self._failed_workers]
        return _ServerGroup(make_topology("line", live_workers), self)

    def start_new_generation(self) -> None:
        with suppress(MembershipChangedError):
            self.all_reduce(MembershipChange().to_record_dict())

    def any_peer_finished(self) -> bool:
        return False

    def all_reduce(self, content: RecordDict) -> ReductionPayload:
        response = self._send_and_receive(content)
        payload = parse_payload(response)
        if isinstance(payload, MembershipChange):
            self._failed_workers = payload.failed_workers
            raise MembershipChangedError
        assert isinstance(payload, ReductionMessage)
        return payload.to_reduction_payload(response)


class _ServerGroup(PayloadGroup):
    def __init__(self, topology: Topology, backend: ServerBackend) -> None:
        super().__init__(topology, backend.local_workers, topology.index(backend.local_workers[0]))
        self._backend = backend

    def count_all_reduce_bytes(self, tensor_bytes: int) -> int:
        return 2 * tensor_bytes  # One upload and one download.

    def neighbor_exchange(
        self, values: Tensor, out: Tensor, encoded: EncodedValues | None = None
    ) -> Work:
        raise InputError(
            "A method with uses_global_average has no neighbors; call only gossip.average."
        )

    def _reduce_payload(self, payload: ReductionPayload) -> ReductionPayload:
        return self._backend.all_reduce(ReductionMessage.build_content(payload))
