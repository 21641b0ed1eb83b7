"""The server's side of a round, from sending the train requests to receiving their replies."""

import time
from collections.abc import Sequence
from functools import reduce
from typing import Self

from flwr.app import Message, RecordDict

from flower_dsgdam.distributed.reduction import ReductionPayload
from flower_dsgdam.errors import RunError
from flower_dsgdam.flower.messages import (
    COLLECT,
    SUBMIT,
    TRAIN,
    MembershipChange,
    ReductionMessage,
    TrainReply,
)
from flower_dsgdam.flower.server.dispatcher import MessageDispatcher, Reply
from flower_dsgdam.storage.summary import FailureKind, RunSummary


class NodeFailedError(RunError):
    """A node reported a failed run."""

    def __init__(self, message: str, failure_kind: FailureKind = FailureKind.ERROR) -> None:
        super().__init__(message)
        self.failure_kind = failure_kind

    @classmethod
    def from_summary(cls, node_label: str, summary: RunSummary) -> Self:
        return cls(f"On {node_label}: {summary.reason}", summary.failure_kind or FailureKind.ERROR)


def run_decentralized_round(
    dispatcher: MessageDispatcher,
    requests: Sequence[Message],
    is_first_round: bool,
    grace_period: float,
) -> list[Message]:
    """Wait for the `TrainReply`s.

    If a reply lists all pending nodes as inactive, and its workers are at least as many, the
    pending nodes are marked as failed after `grace_period` seconds.
    """
    if requests[0].metadata.message_type == SUBMIT:
        started_ids = dispatcher.send_and_receive(requests)
        requests = [Message(RecordDict(), node_id, COLLECT) for node_id in started_ids]
    node_ids = {request.metadata.dst_node_id for request in requests}
    replies: dict[int, Reply] = {}
    deadline = float("inf")
    for replies in dispatcher.poll_replies(requests):
        pending_ids = node_ids - replies.keys() - dispatcher.failed_nodes.keys()
        pending_workers = {dispatcher.worker_names[node_id] for node_id in pending_ids}
        for node_id, (_, reply) in replies.items():
            assert isinstance(reply, TrainReply)
            if reply.summary.failed:
                if is_first_round:
                    node_label = dispatcher.format_node(node_id)
                    raise NodeFailedError.from_summary(node_label, reply.summary)
            elif pending_workers <= set(reply.inactive_workers) and (
                reply.active_worker_count >= len(pending_workers)
            ):
                deadline = min(deadline, time.monotonic() + grace_period)
        if time.monotonic() > deadline:
            for node_id in pending_ids:
                dispatcher.failed_nodes[node_id] = "Its neighbors lost their connections to it."
    return [reply.message for reply in replies.values()]


def run_centralized_round(
    dispatcher: MessageDispatcher, requests: Sequence[Message]
) -> list[Message]:
    """Serve the nodes' all-reduce calls, summing in worker order, until all send a `TrainReply`."""
    worker_names, failure_count = dispatcher.worker_names, len(dispatcher.failed_nodes)
    replies = dispatcher.send_and_receive(requests)
    while True:
        finished = {
            node_id: reply
            for node_id, reply in replies.items()
            if isinstance(reply.payload, TrainReply)
        }
        running_ids = [
            node_id for node_id in worker_names if node_id in replies and node_id not in finished
        ]
        if not running_ids:
            return [reply.message for reply in replies.values()]
        inputs = [
            payload.to_reduction_payload(message.content)
            for message, payload in (replies[node_id] for node_id in running_ids)
            if isinstance(payload, ReductionMessage)
        ]
        if len(dispatcher.failed_nodes) == failure_count and len(inputs) == len(running_ids):
            content = ReductionMessage.build_content(reduce(ReductionPayload.merge, inputs))
        else:
            failed_workers = [
                name for node_id, name in worker_names.items() if node_id not in running_ids
            ]
            content = MembershipChange(failed_workers=failed_workers).to_record_dict()
        failure_count = len(dispatcher.failed_nodes)
        messages = [Message(content, node_id, TRAIN) for node_id in running_ids]
        replies = finished | dispatcher.send_and_receive(messages)
