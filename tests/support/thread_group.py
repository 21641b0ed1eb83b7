"""A backend whose ranks are threads, each with any number of the workers."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from threading import Barrier

from flower_dsgdam.distributed.gossip import CompletedWork
from flower_dsgdam.distributed.reduction import PayloadGroup, ReductionPayload
from tests.support.polling import TIMEOUT


class Rendezvous:
    def __init__(self, world_size):
        self._barrier, self._values = Barrier(world_size, timeout=TIMEOUT), [None] * world_size

    def all_gather(self, rank, value):
        self._values[rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values


class ThreadGroup(PayloadGroup):
    """Also implements `Backend`, since it has one generation."""

    def __init__(self, topology, local_workers, rank, rendezvous):
        super().__init__(topology, tuple(local_workers), rank)
        self._rendezvous = rendezvous
        self.sent_payloads = []

    def _reduce_payload(self, payload):
        self.sent_payloads.append(payload)
        payload = replace(payload, objects=json.loads(json.dumps(payload.objects)))
        return reduce(ReductionPayload.merge, self._rendezvous.all_gather(self.rank, payload))

    def neighbor_exchange(self, values, out, encoded=None):
        def split_rows(tensor):
            return {
                name: tensor.narrow(values.dim() - 2, row, 1).clone()
                for row, name in enumerate(self.local_workers)
            }

        rows = split_rows(values)
        sent = dict(rows) if encoded is None else split_rows(encoded.data)
        for message in self._rendezvous.all_gather(self.rank, sent):
            for name in message.keys() - rows.keys():
                rows[name] = encoded.decode(name, message[name]) if encoded else message[name]
        for row, name in enumerate(self.local_workers):
            neighbors = self.topology.neighbors(name).items()
            out[..., [row], :] = sum(
                weight * (rows[neighbor] - rows[name]) for neighbor, weight in neighbors
            )
        return CompletedWork(out)

    def join_group(self, step):
        return self

    def any_peer_finished(self):
        return False


def run_ranks(topology, placement, function):
    """A future of `function(group)` for each rank. `placement` lists the workers of each."""
    rendezvous = Rendezvous(len(placement))
    with ThreadPoolExecutor(len(placement)) as pool:
        return [
            pool.submit(function, ThreadGroup(topology, workers, rank, rendezvous))
            for rank, workers in enumerate(placement)
        ]
