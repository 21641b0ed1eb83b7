"""The `ServerChannel` of the deployment runtime, which starts a new process for each message.

Each round starts from a snapshot. A method that averages through the server receives many messages
in a round, so each process replays the round from the log of those messages.
"""

from collections.abc import Iterable

from flwr.app import RecordDict

from flower_dsgdam.flower.messages import TrainRequest, parse_payload
from flower_dsgdam.flower.node.client_runner import ClientRunner, ServerChannel
from flower_dsgdam.flower.node.node_state import NodeState
from flower_dsgdam.storage.tensor_file import TensorFile


class _Suspended(BaseException):
    """Unwinds the trainer when it needs a message that only a later process will receive."""

    def __init__(self, reply: RecordDict) -> None:
        self.reply = reply


def run_with_replay(runner: ClientRunner, state: NodeState, content: RecordDict) -> RecordDict:
    """Run the round from its start up to the message `content`, and return the reply to that."""
    if isinstance(parse_payload(content), TrainRequest):
        state.clear_message_log()
    request, *later_messages = state.append_message(content)
    channel = ReplayChannel(state, later_messages)
    try:
        reply = runner.run_rounds(request, channel, state.load_snapshot())
    except _Suspended as suspended:
        return suspended.reply
    state.clear()
    return reply


class ReplayChannel(ServerChannel):
    def __init__(self, state: NodeState, logged_messages: Iterable[RecordDict]) -> None:
        self._state, self._replay_queue = state, iter(logged_messages)

    def send_and_receive(self, reply: RecordDict) -> RecordDict:
        if (content := next(self._replay_queue, None)) is None:
            raise _Suspended(reply)
        return content

    def end_round(self, reply: RecordDict, snapshot: TensorFile) -> RecordDict:
        self._state.clear_message_log()
        self._state.save_snapshot(snapshot)
        raise _Suspended(reply)
