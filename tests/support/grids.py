"""Fake grids that call a real `ClientApp` in threads, like Flower's runtimes without the latency.

Messages and contexts are serialized with Flower's wire format, so no other state outlives a call.
"""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import (
    context_from_proto,
    context_to_proto,
    message_from_proto,
    message_to_proto,
)
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import InMemoryGrid

from flower_dsgdam.runtime.address import find_free_addresses


class SimulatedCrash(BaseException):
    """Raised in a client, it ends the call with no reply."""


class FakeDeploymentGrid:
    """Runs one concurrent call per node. The node IDs are 900, 899, … in the order of `configs`."""

    def __init__(self, app, configs, max_concurrent_calls=None):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.app, self.replies, self.requests = app, [], []
        self.contexts = {
            900 - index: Context(1, 900 - index, config, RecordDict(), {})
            for index, config in enumerate(configs)
        }
        self.reports_unavailable_nodes = False
        self._pool = ThreadPoolExecutor(max_concurrent_calls or max(len(configs), 1))
        self._futures = {}

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        message_ids = [uuid4().hex for _ in messages]
        for message_id, message in zip(message_ids, messages, strict=True):
            message.metadata.__dict__["_message_id"] = message_id
            self.requests.append(message)
            self._futures[message_id] = self._pool.submit(self._call_app, _round_trip(message))
        return message_ids

    def pull_messages(self, message_ids):
        futures = [self._futures[message_id] for message_id in message_ids]
        replies = [future.result() for future in futures if future.done()]
        return [reply for reply in replies if reply]

    def _call_app(self, message):
        node_id = message.metadata.dst_node_id
        context = context_from_proto(context_to_proto(self.contexts[node_id]))
        try:
            reply = self.app(message, context)
        except SimulatedCrash:
            error = Error(ErrorCode.NODE_UNAVAILABLE, "The node is unavailable.")
            return Message(error, reply_to=message) if self.reports_unavailable_nodes else None
        except Exception as error:
            reply = Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message
            )
        self.contexts[node_id] = context
        self.replies.append(reply)
        return _round_trip(reply)


class FakeSimulationGrid(FakeDeploymentGrid, InMemoryGrid):
    """Runs one call at a time, as with Flower's default resources on two cores."""

    def __init__(self, app, node_count):
        configs = [
            {"partition-id": index, "num-partitions": node_count} for index in range(node_count)
        ]
        super().__init__(app, configs, max_concurrent_calls=1)


def make_node_configs(count):
    """Node configs on free loopback ports, in worker order."""
    ports = sorted(int(address.split(":")[1]) for address in find_free_addresses(count))
    return [{"address": f"127.0.0.1:{port}"} for port in ports]


def make_deployment_grid(app, node_count):
    return FakeDeploymentGrid(app, make_node_configs(node_count))


def _round_trip(message):
    return message_from_proto(message_to_proto(message))
