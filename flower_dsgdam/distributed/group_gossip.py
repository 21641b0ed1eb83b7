"""The `Gossip` that a method gets: a worker group, with its traffic counted."""

from torch import Tensor

from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.gossip import Gossip, Work
from flower_dsgdam.distributed.group import EncodedValues, WorkerGroup


class GroupGossip(Gossip):
    def __init__(self, group: WorkerGroup, counters: Counters) -> None:
        self._group, self._counters = group, counters
        self._total_degree = sum(len(group.topology.neighbors(n)) for n in group.local_workers)

    def start(self, values: Tensor, out: Tensor, encoded: EncodedValues | None = None) -> Work:
        group, sent = self._group, values if encoded is None else encoded.data
        self._counters.exchange_count += 1
        self._counters.bytes_sent += sent.nbytes // len(group.local_workers) * self._total_degree
        return group.neighbor_exchange(values, out, encoded)

    def average(self, values: Tensor) -> None:
        total = self._group.sum_workers(values)
        values.copy_(total / self._group.worker_count)
        self._counters.exchange_count += 1
        self._counters.bytes_sent += self._group.count_all_reduce_bytes(total.nbytes)
