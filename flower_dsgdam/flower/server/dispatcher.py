"""Sends messages to nodes and polls for replies, so that a failure is seen before the timeout."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flwr.app import DEFAULT_TTL, Error, Message
from flwr.serverapp import Grid

from flower_dsgdam.errors import InputError, RunError, format_list
from flower_dsgdam.flower.compat import ErrorKind, classify_error
from flower_dsgdam.flower.messages import (
    RECORD_KEY,
    ErrorReply,
    Payload,
    StateLostReply,
    parse_payload,
)

MIN_POLL_INTERVAL, MAX_POLL_INTERVAL = 0.02, 0.5
"""In seconds. `Grid.pull_messages` does not block."""


class Reply(NamedTuple):
    message: Message
    payload: Payload | None
    """None for the empty reply to `SUBMIT`."""


class MessageDispatcher:
    def __init__(self, grid: Grid, timeout: float) -> None:
        self.grid, self._timeout = grid, timeout
        self.worker_names: Mapping[int, str] = {}
        """By node ID, in worker order."""
        self.failed_nodes: dict[int, str] = {}
        """The reason of each failure, by node ID. Replies from these nodes are not awaited."""

    def format_node(self, node_id: int) -> str:
        name = self.worker_names.get(node_id)
        return f"{name} (node {node_id})" if name else f"node {node_id}"

    def send_and_receive(self, messages: Sequence[Message]) -> dict[int, Reply]:
        """Return the replies by node ID, once every node has replied or failed."""
        *_, replies = self.poll_replies(messages)
        return replies

    def poll_replies(self, messages: Sequence[Message]) -> Iterator[dict[int, Reply]]:
        """Send `messages`, and yield all replies after each poll until none is pending."""
        for message in messages:
            # Flower reports an expired message like an unavailable node.
            message.metadata.ttl = self._timeout + DEFAULT_TTL
        message_ids = list(self.grid.push_messages(messages))
        deadline = time.monotonic() + self._timeout
        if len(message_ids) < len(messages) or not all(message_ids):
            raise RunError("The SuperLink rejected a message to a node; see the SuperLink's log.")
        pending = {
            message_id: message.metadata.dst_node_id
            for message_id, message in zip(message_ids, messages, strict=True)
        }
        replies: dict[int, Reply] = {}
        poll_interval = MIN_POLL_INTERVAL
        while True:
            for message in self.grid.pull_messages(list(pending)):
                node_id = pending.pop(message.metadata.reply_to_message_id)
                if reply := self._parse_reply(message, node_id):
                    replies[node_id] = reply
            yield replies
            pending = {
                message_id: node_id
                for message_id, node_id in pending.items()
                if node_id not in self.failed_nodes
            }
            if not pending:
                return
            if time.monotonic() > deadline:
                nodes = format_list([self.format_node(node_id) for node_id in pending.values()])
                raise RunError(
                    f"No reply from {nodes} within timeout = {self._timeout:g} s; increase timeout "
                    "or num_rounds."
                )
            time.sleep(poll_interval)
            poll_interval = min(1.1 * poll_interval, MAX_POLL_INTERVAL)

    def _parse_reply(self, message: Message, node_id: int) -> Reply | None:
        """Return None if the node is unavailable, and raise if its `ClientApp` failed."""
        if message.has_error():
            self._handle_flower_error(message.error, node_id)
            return None
        payload = parse_payload(message.content) if RECORD_KEY in message.content else None
        if isinstance(payload, StateLostReply):
            self.failed_nodes[node_id] = "It has no state for this run, as after a restart."
            return None
        if isinstance(payload, ErrorReply):
            error_class = InputError if payload.is_input_error else RunError
            raise error_class(f"On {self.format_node(payload.node_id)}: {payload.reason}")
        return Reply(message, payload)

    def _handle_flower_error(self, error: Error, node_id: int) -> None:
        reason = (error.reason or "unknown reason").strip().splitlines()[-1]
        match classify_error(error):
            case ErrorKind.NODE_UNAVAILABLE:
                self.failed_nodes[node_id] = reason
                return
            case ErrorKind.APP_LOAD_FAILED:
                reason += "; see the node's log, and install the app's dependencies on the node."
            case ErrorKind.HANDLER_MISSING:
                reason = "it has no flower_dsgdam handlers; use make_client_app or add_handlers."
        raise RunError(f"The ClientApp of {self.format_node(node_id)} failed: {reason}")
