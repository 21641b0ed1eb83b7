"""The `ClientApp` handlers for this package's strategies."""

import logging
from collections.abc import Callable
from functools import partial

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from flower_dsgdam.distributed.backends.grpc.tls import make_key
from flower_dsgdam.errors import InputError
from flower_dsgdam.flower import messages
from flower_dsgdam.flower.messages import (
    ErrorReply,
    RegistrationReply,
    RegistrationRequest,
    StateLostReply,
)
from flower_dsgdam.flower.node.client_runner import ClientRunner, ProblemFactory
from flower_dsgdam.flower.node.node_config import NodeConfig
from flower_dsgdam.flower.node.node_state import NodeState
from flower_dsgdam.flower.node.replay_channel import run_with_replay
from flower_dsgdam.flower.simulation.background_worker import BackgroundWorkerHandle

log = logging.getLogger(__name__)

Handler = Callable[[RecordDict, Context], RecordDict]
"""Maps the content of a request to the content of its reply."""


def make_client_app(load: ProblemFactory | None = None) -> ClientApp:
    """Create a `ClientApp` for this package's strategies.

    Parameters
    ----------
    load : Callable[[Context], Problem | tuple], optional
        Returns this node's `problem`, `(problem, data)` or `(problem, data, test)`. `data` and
        `test` are each a tuple of tensors, a `Dataset` or a path, and are local to this node.
        Omitted values come from the node config, or else from the strategy's options.
    """
    return add_handlers(ClientApp(), load)


def add_handlers(app: ClientApp, load: ProblemFactory | None = None) -> ClientApp:
    """Register the handlers of `make_client_app` on `app`, in addition to its existing ones."""
    handlers: dict[str, Handler] = {
        messages.REGISTER: _handle_register,
        messages.TRAIN: partial(_handle_train, load),
        messages.SUBMIT: partial(_handle_submit, load),
        messages.COLLECT: _handle_collect,
    }
    for message_type, handler in handlers.items():
        category, action = message_type.split(".")
        getattr(app, category)(action)(partial(_call_handler, handler))
    return app


def _call_handler(handler: Handler, message: Message, context: Context) -> Message:
    try:
        content = handler(message.content, context)
    except Exception as error:
        if not isinstance(error, InputError):
            log.exception("Node %d failed.", context.node_id)
        content = ErrorReply.from_exception(error, context.node_id).to_record_dict()
    return Message(content, reply_to=message)


def _handle_register(content: RecordDict, context: Context) -> RecordDict:
    request = RegistrationRequest.from_record_dict(content)
    config = NodeConfig.validate_options(context.node_config)
    private_key, public_key = make_key()
    NodeState(context.state).register(private_key, request.socket_directory)
    return RegistrationReply(
        public_key=public_key.decode(),
        name=config.name or None,
        address=config.get_advertised_address(),
        has_local_data=bool(config.data),
        partition_id=config.partition_id,
        num_partitions=config.num_partitions,
    ).to_record_dict()


def _handle_train(load: ProblemFactory | None, content: RecordDict, context: Context) -> RecordDict:
    state = NodeState(context.state)
    if not state.is_registered:
        return StateLostReply().to_record_dict()
    if state.socket_directory:
        _handle_submit(load, content, context)
        return _handle_collect(content, context)
    return run_with_replay(ClientRunner(context, load, state.private_key), state, content)


def _handle_submit(
    load: ProblemFactory | None, content: RecordDict, context: Context
) -> RecordDict:
    runner = ClientRunner(context, load, NodeState(context.state).private_key)
    _get_background_worker(context).submit(content, runner)
    return RecordDict()


def _handle_collect(content: RecordDict, context: Context) -> RecordDict:
    return _get_background_worker(context).collect()


def _get_background_worker(context: Context) -> BackgroundWorkerHandle:
    socket_directory = NodeState(context.state).socket_directory
    assert socket_directory is not None
    return BackgroundWorkerHandle(socket_directory, context.node_id)
