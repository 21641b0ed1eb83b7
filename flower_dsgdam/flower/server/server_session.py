"""The server's state during one run: the participating nodes, their requests, and the result."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from logging import INFO, WARNING
from typing import Self

from flwr.app import ArrayRecord, Message
from flwr.common import log
from flwr.serverapp import Grid

from flower_dsgdam.config.fingerprint import Fingerprint, find_differences
from flower_dsgdam.distributed.backends.grpc.tls import issue_certificate, make_authority
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.flower.compat import is_simulation_grid
from flower_dsgdam.flower.messages import SUBMIT, TRAIN, TrainReply, TrainRequest, parse_payload
from flower_dsgdam.flower.server.discovery import (
    check_reachability,
    discover_nodes,
    get_configured_names,
)
from flower_dsgdam.flower.server.dispatcher import MessageDispatcher
from flower_dsgdam.flower.server.options import DEFAULT_START_TIMEOUT, StrategyOptions
from flower_dsgdam.flower.server.rounds import (
    NodeFailedError,
    run_centralized_round,
    run_decentralized_round,
)
from flower_dsgdam.flower.simulation.background_worker import create_socket_directory
from flower_dsgdam.metrics.specs import MetricSpec
from flower_dsgdam.report.progress import format_summary
from flower_dsgdam.runtime.address import find_free_addresses
from flower_dsgdam.runtime.lifecycle import ActiveRun, open_run
from flower_dsgdam.storage.run_directory import RunDirectory, RunResult
from flower_dsgdam.storage.summary import (
    SUMMARY_FILE,
    FailureKind,
    RunStatus,
    merge_warnings,
    select_best_result,
)
from flower_dsgdam.training.result import build_summary
from flower_dsgdam.training.run_spec import compute_graph_digest


class ServerSession:
    def __init__(
        self,
        options: StrategyOptions,
        dispatcher: MessageDispatcher,
        num_rounds: int,
        socket_directory: str | None,
        run: ActiveRun,
    ) -> None:
        """`socket_directory` is None under the deployment runtime."""
        self.spec, self.metrics_log = options.initial_spec, run.metrics_log
        self.result: RunResult | None = None
        """Of the latest round."""
        self._options, self._dispatcher, self._num_rounds = options, dispatcher, num_rounds
        self._socket_directory, self._run = socket_directory, run
        self._request_templates: dict[int, TrainRequest] = {}
        """By node ID: the fields that are the same in every round."""
        self._logged_failures: set[int] = set()
        self._metric_specs: Sequence[MetricSpec] = ()

    @classmethod
    @contextmanager
    def open(
        cls, options: StrategyOptions, grid: Grid, num_rounds: int, timeout: float
    ) -> Iterator[Self]:
        """Lock the output directory and register the nodes. On an error, record the failure."""
        with ExitStack() as stack:
            socket_directory = (
                stack.enter_context(create_socket_directory()) if is_simulation_grid(grid) else None
            )
            output_directory = options.initial_spec.config.out
            run = stack.enter_context(open_run(output_directory, _prepare_output_directory))
            dispatcher = MessageDispatcher(grid, timeout)
            session = cls(options, dispatcher, num_rounds, socket_directory, run)
            try:
                session._assign_workers()
                yield session
            except (InputError, RunError) as error:
                session._store_failure(error)
                raise
            session._log_result()

    def build_train_requests(self, server_round: int, arrays: ArrayRecord) -> list[Message]:
        """Only round 1 carries `arrays`. Afterwards, each node continues from its own state."""
        failed_nodes, worker_names = self._dispatcher.failed_nodes, self._dispatcher.worker_names
        round_fields = {
            "server_round": server_round,
            "target_step": self.spec.config.steps * server_round // self._num_rounds,
            "failed_workers": [
                name for node_id, name in worker_names.items() if node_id in failed_nodes
            ],
        }
        array_records = {"arrays": arrays} if server_round == 1 else {}
        has_simulated_peers = self._socket_directory and not self.spec.method.uses_global_average
        return [
            Message(
                template.model_copy(update=round_fields).to_record_dict(**array_records),
                node_id,
                SUBMIT if has_simulated_peers else TRAIN,
                group_id=str(server_round),
            )
            for node_id, template in self._request_templates.items()
            if node_id not in failed_nodes
        ]

    def run_round(self, requests: Sequence[Message]) -> list[Message]:
        if self.spec.method.uses_global_average:
            return run_centralized_round(self._dispatcher, requests)
        return run_decentralized_round(
            self._dispatcher,
            requests,
            is_first_round=self.result is None,
            grace_period=self.spec.config.peer_timeout,
        )

    def aggregate_replies(self, messages: Iterable[Message]) -> RunResult:
        """Select the model that covers the most workers, and mark the other workers as failed."""
        dispatcher = self._dispatcher
        contents = {message.metadata.src_node_id: message.content for message in messages}
        replies = {
            node_id: payload
            for node_id, content in contents.items()
            if isinstance(payload := parse_payload(content), TrainReply)
        }
        if not replies:
            node_id, reason = next(reversed(dispatcher.failed_nodes.items()))
            raise RunError(
                f"All nodes have failed. The last was {dispatcher.format_node(node_id)}: {reason}"
            )
        self._check_handshake_configs(replies)

        summaries = {node_id: reply.summary for node_id, reply in replies.items()}
        best_id = select_best_result(summaries)
        best_reply = replies[best_id]
        if best_reply.summary.failed:
            raise NodeFailedError.from_summary(dispatcher.format_node(best_id), best_reply.summary)
        self._mark_failed(best_reply.inactive_workers)
        summary = best_reply.summary.replace(warnings=merge_warnings(summaries.values()))
        if summary.stopped:
            summary = summary.replace(
                reason="The run has not finished; this is the model of its latest round."
            )
        result = replace(best_reply.to_run_result(contents[best_id]), summary=summary)
        self._store_result(result, best_reply)
        return result

    def _check_handshake_configs(self, replies: Mapping[int, TrainReply]) -> None:
        format_node = self._dispatcher.format_node
        (first_id, first_reply), *other_replies = replies.items()
        for node_id, reply in other_replies:
            for key, expected, actual in find_differences(
                first_reply.handshake_config, reply.handshake_config
            ):
                raise InputError(
                    f"{key} is {expected} on {format_node(first_id)} but {actual} on "
                    f"{format_node(node_id)}; use the same problem on every node."
                )

    def _mark_failed(self, inactive_workers: Sequence[str]) -> None:
        """Also logs each failure once, including those that the dispatcher detected."""
        dispatcher, failed_nodes = self._dispatcher, self._dispatcher.failed_nodes
        for node_id, name in dispatcher.worker_names.items():
            if name in inactive_workers:
                failed_nodes.setdefault(node_id, "It was disconnected from the other nodes.")
            if node_id in failed_nodes and node_id not in self._logged_failures:
                node_label = dispatcher.format_node(node_id)
                log(WARNING, "Continuing without %s. %s", node_label, failed_nodes[node_id])
                self._logged_failures.add(node_id)

    def _store_result(self, result: RunResult, reply: TrainReply) -> None:
        if self.result is None:
            # The first reply identifies the nodes' problem and data.
            spec = self.spec
            config = spec.config.model_copy(update={"problem": result.summary.problem})
            objects = {**spec.objects, **reply.objects}
            fingerprint = Fingerprint(config, compute_graph_digest(spec.topology), objects)
            self._run.write_config(fingerprint, spec.topology, reply.metric_specs)
            self._metric_specs = reply.metric_specs
        self.result = result
        for record in reply.metrics_records:
            self.metrics_log.append(record)
        self._run.write_result(result)

    def _assign_workers(self) -> None:
        """Give each node a worker name, its neighbors' addresses and a certificate."""
        options, dispatcher, start_time = self._options, self._dispatcher, time.monotonic()
        start_timeout = options.explicit_start_timeout or DEFAULT_START_TIMEOUT
        registry = discover_nodes(
            dispatcher, self._socket_directory, options.required_node_count, start_timeout
        )
        configured_names = get_configured_names(registry)
        self.spec = spec = options.resolve_spec(len(registry), configured_names)
        names = dict(zip(registry, configured_names or spec.topology.names, strict=True))
        dispatcher.worker_names = names

        node_options = spec.config.to_options()
        node_options.pop("out", None)
        addresses: dict[str, str]
        if spec.method.uses_global_average:
            addresses = {}
        elif self._socket_directory:
            addresses = dict(zip(names.values(), find_free_addresses(len(names)), strict=True))
        else:
            check_reachability(registry, names, spec.topology)
            addresses = {
                names[node_id]: node.address for node_id, node in registry.items() if node.address
            }
            # A node that was slow to register will be as slow to start each round.
            node_options["start-timeout"] = options.explicit_start_timeout or max(
                start_timeout, time.monotonic() - start_time
            )

        session_id = secrets.token_hex(8)
        authority = make_authority(f"flower-{session_id}")
        for node_id, name in names.items():
            certificate = issue_certificate(name, registry[node_id].public_key.encode(), authority)
            self._request_templates[node_id] = TrainRequest(
                session_id=session_id,
                worker_name=name,
                options=node_options,
                topology_json=spec.topology.to_json(),
                bind_address=addresses.get(name) if self._socket_directory else None,
                neighbor_addresses={
                    neighbor: addresses[neighbor]
                    for neighbor in spec.topology.neighbors(name)
                    if neighbor in addresses
                },
                certificate=certificate.decode(),
                root_certificate=authority.certificate.decode(),
            )
            address = addresses.get(name, "none")
            log(INFO, "Registered %s, address: %s", dispatcher.format_node(node_id), address)

    def _store_failure(self, error: Exception) -> None:
        """The latest round's model stays in the output directory, for use as `init`."""
        if self.result is None and isinstance(error, InputError):
            return  # The output directory stays empty, so a retry can use it.
        failure_kind = (
            FailureKind.INVALID_INPUT if isinstance(error, InputError) else FailureKind.ERROR
        )
        if isinstance(error, NodeFailedError):
            failure_kind = error.failure_kind
        spec = self.spec
        summary = self.result.summary if self.result else build_summary(spec.config, spec.topology)
        self.result = RunResult(summary.as_failed(failure_kind, str(error)))
        self._run.write_result(self.result)

    def _log_result(self) -> None:
        assert self.result is not None
        summary = self.result.summary
        for warning in summary.warnings:
            log(INFO, "%s", warning)
        level = INFO if summary.status is RunStatus.COMPLETE else WARNING
        log(level, "%s", format_summary(summary, self._metric_specs))
        if self._run.directory:
            log(INFO, "Run directory: %s", self._run.directory.path)


def _prepare_output_directory(directory: RunDirectory) -> None:
    """A run that failed in its first round left only its summary, which the next run replaces."""
    if [path.name for path in directory.path.iterdir()] == [SUMMARY_FILE]:
        with suppress(InputError, OSError):
            if (summary := directory.read_summary()) and summary.failed:
                (directory.path / SUMMARY_FILE).unlink()
    if any(directory.path.iterdir()):
        raise InputError(f"{directory.path} is not empty; set out to another directory.")
