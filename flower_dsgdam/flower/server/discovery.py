"""Registers the nodes of a run, validates their configs, and sorts them into worker order."""

import time
from collections.abc import Mapping, Sequence
from logging import WARNING

from flwr.app import Message
from flwr.common import log

from flower_dsgdam.errors import InputError, RunError, format_list
from flower_dsgdam.flower.messages import REGISTER, RegistrationReply, RegistrationRequest
from flower_dsgdam.flower.server.dispatcher import MessageDispatcher
from flower_dsgdam.runtime.address import Address
from flower_dsgdam.topology import Topology
from flower_dsgdam.topology.names import check_names

MIN_NODES = 2
POLL_INTERVAL = 0.2
LOG_INTERVAL = 60.0

NodeRegistry = Mapping[int, RegistrationReply]
"""By node ID."""


def discover_nodes(
    dispatcher: MessageDispatcher,
    socket_directory: str | None,
    expected_count: int | None,
    start_timeout: float,
) -> NodeRegistry:
    """Register `expected_count` nodes or, if None, all that connect while the first ones reply."""
    registry: dict[int, RegistrationReply] = {}
    is_simulation, deadline = socket_directory is not None, time.monotonic() + start_timeout
    while True:
        known_ids = registry.keys() | dispatcher.failed_nodes.keys()
        new_ids = [
            node_id for node_id in dispatcher.grid.get_node_ids() if node_id not in known_ids
        ]
        if new_ids:
            registry |= _request_registration(dispatcher, new_ids, socket_directory, start_timeout)
            continue
        # A simulated node reports the total node count, so waiting for more is pointless.
        total = next(iter(registry.values())).num_partitions if is_simulation and registry else None
        if len(registry) >= (total or expected_count or MIN_NODES) or time.monotonic() > deadline:
            break
        time.sleep(POLL_INTERVAL)
    _check_node_count(dispatcher, registry, expected_count, is_simulation)
    _check_all_or_none("data", {node_id: node.has_local_data for node_id, node in registry.items()})
    _check_all_or_none("name", {node_id: bool(node.name) for node_id, node in registry.items()})
    return dict(sorted(registry.items(), key=lambda item: _get_sort_key(*item)))


def get_configured_names(registry: NodeRegistry) -> tuple[str, ...] | None:
    return check_names(node.name for node in registry.values() if node.name) or None


def check_reachability(
    registry: NodeRegistry, worker_names: Mapping[int, str], topology: Topology
) -> None:
    """Addresses must be unique, and at least one endpoint of each edge must have one."""
    ids_by_address: dict[str, int] = {}
    for node_id, node in registry.items():
        if node.address and ids_by_address.setdefault(node.address, node_id) != node_id:
            raise InputError(
                f"Nodes {ids_by_address[node.address]} and {node_id} both have the address "
                f"{node.address}; use a different host or port for each."
            )
    unreachable = {
        worker_names[node_id]: node_id for node_id, node in registry.items() if not node.address
    }
    for first, second in topology.edges:
        if first in unreachable and second in unreachable:
            raise InputError(
                f"Neither {first} (node {unreachable[first]}) nor its neighbor {second} (node "
                f"{unreachable[second]}) has an address; start the SuperNodes with "
                "--node-config 'address=\"HOST:PORT\"'."
            )


def _request_registration(
    dispatcher: MessageDispatcher,
    node_ids: Sequence[int],
    socket_directory: str | None,
    start_timeout: float,
) -> NodeRegistry:
    """A SuperNode handles one message at a time, so wait for a busy one past `start_timeout`."""
    content = RegistrationRequest(socket_directory=socket_directory).to_record_dict()
    requests = [Message(content, node_id, REGISTER) for node_id in node_ids]
    registry: NodeRegistry = {}
    next_log_time = time.monotonic() + start_timeout
    for replies in dispatcher.poll_replies(requests):
        registry = {
            node_id: reply.payload
            for node_id, reply in replies.items()
            if isinstance(reply.payload, RegistrationReply)
        }
        pending_nodes = [
            dispatcher.format_node(node_id)
            for node_id in node_ids
            if node_id not in registry and node_id not in dispatcher.failed_nodes
        ]
        if pending_nodes and not socket_directory and time.monotonic() > next_log_time:
            log(
                WARNING,
                "Waiting for %s: still starting, or busy with a previous run.",
                format_list(pending_nodes),
            )
            next_log_time = time.monotonic() + LOG_INTERVAL
    return registry


def _get_sort_key(node_id: int, node: RegistrationReply) -> tuple[int, str, str, int, int]:
    """Node IDs are random, so they only break ties: equal node configs reproduce the run."""
    address = Address.parse(node.address) if node.address else Address("", 0)
    return node.partition_id or 0, (node.name or "").lower(), address.host, address.port, node_id


def _check_node_count(
    dispatcher: MessageDispatcher,
    registry: NodeRegistry,
    expected_count: int | None,
    is_simulation: bool,
) -> None:
    count, required = len(registry), expected_count or MIN_NODES
    if count == required or (count > required and not expected_count):
        return
    nodes = format_list([f"node {node_id}" for node_id in sorted(registry)], max_count=3) or "none"
    failures = "".join(
        f" Node {node_id} failed: {reason}" for node_id, reason in dispatcher.failed_nodes.items()
    )
    remedy = f"start {required - count} more" if count < required else f"stop {count - required}"
    if is_simulation:
        remedy = f"run with --federation-config 'num-supernodes={required}'"
    raise RunError(
        f"The topology needs {required} nodes, but Flower has {count} ({nodes}); {remedy}, or "
        f"change workers or topology.{failures}"
    )


def _check_all_or_none(key: str, is_set_by_node: Mapping[int, bool]) -> None:
    ids_with_key = {node_id for node_id, is_set in is_set_by_node.items() if is_set}
    if ids_with_key and (ids_without_key := is_set_by_node.keys() - ids_with_key):
        raise InputError(
            f"Node {min(ids_with_key)} has '{key}' in its node config, but node "
            f"{min(ids_without_key)} does not; set it on every node or on none."
        )
