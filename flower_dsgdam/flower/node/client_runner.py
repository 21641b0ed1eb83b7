"""A node's side of a run: the standard `Trainer`, paused at the end of each round."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from flwr.app import Context, RecordDict
from torch import nn

from flower_dsgdam.data import LocalDataset
from flower_dsgdam.distributed.backends.grpc.backend import PeerEndpoint
from flower_dsgdam.distributed.backends.grpc.link_state import LinkState, LinkStatus
from flower_dsgdam.distributed.backends.grpc.tls import Credentials, Identity
from flower_dsgdam.errors import InputError, RunError, format_list
from flower_dsgdam.flower.messages import TrainReply, TrainRequest, read_tensors
from flower_dsgdam.flower.node.node_config import NodeConfig
from flower_dsgdam.flower.node.server_backend import ServerBackend
from flower_dsgdam.problems import Problem
from flower_dsgdam.runtime.peer import Peer
from flower_dsgdam.storage.metrics_log import MetricsLog, MetricsRecord
from flower_dsgdam.storage.run_directory import RunResult
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.topology import Topology
from flower_dsgdam.training.callbacks import Callback, MetricsLogCallback
from flower_dsgdam.training.run_spec import RunSpec, resolve_run_spec
from flower_dsgdam.training.trainer import Trainer

ProblemFactory = Callable[[Context], Problem | tuple[Any, ...]]
"""Returns a node's `problem`, `(problem, data)` or `(problem, data, test)`."""


class ServerChannel(Protocol):
    """A blocking connection to the server. Each Flower runtime has its own implementation."""

    def send_and_receive(self, reply: RecordDict) -> RecordDict:
        """Reply to the server's last message, and return its next one."""

    def end_round(self, reply: RecordDict, snapshot: TensorFile) -> RecordDict:
        """As `send_and_receive`. Saves `snapshot` if the next round runs in another process."""


class ClientRunner:
    def __init__(self, context: Context, load: ProblemFactory | None, private_key: bytes) -> None:
        self._context, self._load, self._private_key = context, load, private_key
        self._peer: Peer | None = None
        self._cancelled = False

    def run_rounds(
        self, content: RecordDict, channel: ServerChannel, snapshot: TensorFile | None = None
    ) -> RecordDict:
        """Train from the `TrainRequest` in `content` to the end, and return the last reply.

        `snapshot` is the state after the previous round, if there was one.
        """
        request = TrainRequest.from_record_dict(content)
        spec = replace(self._resolve_spec(request), initial_weights=read_tensors(content, "arrays"))
        dataset = spec.load_dataset([request.worker_name])
        while True:
            metrics_log = MetricsLog()
            callbacks: list[Callback] = [MetricsLogCallback(metrics_log)]
            if spec.method.uses_global_average:
                backend = ServerBackend(
                    request.worker_name,
                    spec.topology,
                    request.failed_workers,
                    channel.send_and_receive,
                )
                trainer = Trainer(spec, dataset, backend, callbacks, initial_state=snapshot)
                result = trainer.run(request.target_step)
            else:
                with self._create_peer(spec, dataset, request, callbacks, snapshot) as peer:
                    trainer, result = peer.trainer, _run_peer(peer, request)
            state = trainer.global_state
            inactive_workers = state.membership.inactive_workers if state else []
            reply = TrainReply.build_content(spec, result, metrics_log.records, inactive_workers)
            if result.model is None or request.target_step == spec.config.steps:
                return reply
            snapshot = trainer.state_dict().copy()
            request = TrainRequest.from_record_dict(channel.end_round(reply, snapshot))

    def cancel(self) -> None:
        """End the current round early. Safe to call from another thread.

        A method that averages through the server has no peer to stop: its channel raises instead.
        """
        self._cancelled = True
        if self._peer:
            self._peer.stop()

    def _resolve_spec(self, request: TrainRequest) -> RunSpec:
        node_config = NodeConfig.validate_options(self._context.node_config)
        overrides: dict[str, Any] = node_config.to_options()
        if self._load:
            overrides |= _parse_load_result(self._load(self._context))
        topology = Topology.from_json(request.topology_json)
        options = request.options | overrides | {"topology": topology}
        has_local_module = isinstance(getattr(overrides.get("problem"), "model", None), nn.Module)
        if "model" in options and has_local_module:
            raise InputError(
                f"model = '{options['model']}' would replace the module that load returned; "
                'omit that option, or set it to "" in the run config.'
            )
        if "test" in overrides and "data" not in overrides:
            # Nodes that partition a shared `data` also partition `test`, so it must be shared too.
            raise InputError(
                "The node sets test but not data; set both on the node, or pass test to the "
                "strategy."
            )
        return resolve_run_spec(options, data_is_local="data" in overrides)

    def _create_peer(
        self,
        spec: RunSpec,
        dataset: LocalDataset,
        request: TrainRequest,
        callbacks: list[Callback],
        snapshot: TensorFile | None,
    ) -> Peer:
        """A peer lasts one round: its neighbors would block on one that idled between rounds."""
        bind_address = (
            request.bind_address
            or NodeConfig.validate_options(self._context.node_config).get_bind_address()
        )
        identity = Identity(self._private_key, request.certificate.encode())
        credentials = Credentials(identity, request.root_certificate.encode())
        endpoint = PeerEndpoint(
            request.worker_name, bind_address, request.neighbor_addresses, credentials
        )
        if request.server_round == 1:
            callbacks = [*callbacks, _InitialLinkCheck(lambda: peer.get_link_statuses(), request)]
        run_id = f"{request.session_id}, round {request.server_round}"
        self._peer = peer = Peer(spec, dataset, endpoint, run_id, callbacks, initial_state=snapshot)
        peer.mark_failed(request.failed_workers)
        if self._cancelled:
            peer.stop()
        return peer


def _run_peer(peer: Peer, request: TrainRequest) -> RunResult:
    result = peer.run(request.target_step)
    statuses = {state.status for state in peer.get_link_statuses().values()}
    if result.model or request.server_round == 1 or LinkStatus.UP in statuses:
        return result
    # All neighbors failed between two rounds. Continue alone, as after failures within a round.
    peer.mark_failed(set(peer.trainer.spec.topology.names) - {request.worker_name})
    return peer.run(request.target_step)


def _parse_load_result(result: object) -> dict[str, Any]:
    values = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(values) <= 3 or not isinstance(values[0], Problem):
        type_names = ", ".join(type(value).__name__ for value in values)
        raise InputError(
            "load must return a Problem, (problem, data) or (problem, data, test), "
            f"got ({type_names})."
        )
    items = zip(("problem", "data", "test"), values, strict=False)
    return {key: value for key, value in items if value is not None}


@dataclass(frozen=True)
class _InitialLinkCheck(Callback):
    """Fails a run that starts with a link down, which indicates a configuration error.

    It is a callback because the rendezvous happens inside `Peer.run`, and the evaluation at step 0
    is the first event after it.
    """

    get_link_statuses: Callable[[], dict[str, LinkState]]
    request: TrainRequest

    def on_evaluation(self, record: MetricsRecord) -> None:
        if record["step"] > 0:
            return
        addresses = self.request.neighbor_addresses
        down_links = [
            f"{name} at {addresses.get(name, 'no address')} ({state.detail})"
            for name, state in self.get_link_statuses().items()
            if state.status not in (LinkStatus.UP, LinkStatus.PEER_SHUTDOWN)
        ]
        if down_links:
            raise RunError(
                f"{self.request.worker_name} has no link to {format_list(down_links)}; check the "
                "addresses and firewalls, or increase start-timeout for a slow node."
            )
