"""Building a validated topology from a generator name, a graph file or a networkx graph."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from flower_dsgdam.errors import InputError, format_list, format_suggestion
from flower_dsgdam.topology.generators import GENERATORS, check_size
from flower_dsgdam.topology.graph_spec import GraphSpec
from flower_dsgdam.topology.names import check_names, make_default_names
from flower_dsgdam.topology.readers import convert_networkx_graph, read_graph
from flower_dsgdam.topology.topology import Topology
from flower_dsgdam.topology.weights import (
    build_adjacency,
    compute_metropolis_weights,
    normalize_user_weights,
)

_DEFAULT_WORKER_COUNT = 10
# Nodes are classified as strings, because GraphML stores integer and tuple nodes as strings.
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_TUPLE = re.compile(r"\(.*,.*\)")


def make_topology(
    spec: "str | Path | nx.Graph[Any]", workers: int | Sequence[str] | None = None, seed: int = 0
) -> Topology:
    """Build the graph that `spec` describes, with Metropolis weights unless it specifies weights.

    Parameters
    ----------
    spec
        A key of `GENERATORS`, the path of a graph file, or a networkx graph.
    workers
        The worker count, or the worker names in order. The default is the node count of the file
        or graph, and 10 for a generator.
    seed
        The seed of the `random` generator.
    """
    names = check_names(workers) if isinstance(workers, Sequence) else None
    worker_count = len(workers) if isinstance(workers, Sequence) else workers
    if isinstance(spec, nx.Graph):
        return _build_topology(convert_networkx_graph(spec), "The graph", worker_count, names)
    if isinstance(spec, str) and spec.lower() in GENERATORS:
        worker_count = _DEFAULT_WORKER_COUNT if worker_count is None else worker_count
        check_size(worker_count)
        adjacency = build_adjacency(worker_count, GENERATORS[spec.lower()](worker_count, seed))
        return Topology(
            names or make_default_names(worker_count), compute_metropolis_weights(adjacency)
        )
    if not isinstance(spec, str | Path):
        raise InputError(
            "topology must be a graph name such as 'ring', a file or a networkx graph, "
            f"got {spec!r:.40}."
        )
    path = Path(spec).expanduser()
    if isinstance(spec, str) and re.fullmatch(r"[\w -]{0,99}", spec) and not path.is_file():
        raise InputError(
            f"topology must be a graph name or an existing file, got '{spec}'; "
            + format_suggestion(spec, GENERATORS)
        )
    return _build_topology(read_graph(path), str(path), worker_count, names)


def _build_topology(
    graph: GraphSpec,
    source_name: str,
    worker_count: int | None,
    requested_names: tuple[str, ...] | None,
) -> Topology:
    node_count = len(graph.nodes)
    check_size(node_count, (len(graph.weights) - node_count) // 2)
    node_order, names = _match_nodes(graph.nodes, source_name, requested_names)
    if worker_count not in (None, node_count):
        raise InputError(
            f"{source_name} has {node_count} workers, but {worker_count} are requested; "
            "change workers or the graph."
        )
    pairs = np.argsort(node_order)[graph.pairs]
    unspecified = np.isnan(graph.weights)
    if np.isin(graph.weights[~unspecified], (0, 1)).all():
        # A 0/1 matrix is an adjacency matrix, and specifies no weights.
        adjacency = build_adjacency(node_count, pairs[graph.weights != 0])
        return Topology(names, compute_metropolis_weights(adjacency))
    if unspecified.any():
        source, target = pairs[unspecified.argmax()]
        raise InputError(
            f"{source_name} has no weight between {names[source]} and {names[target]}; "
            "specify a weight for every edge or for none."
        )
    rows, columns = pairs.T
    weights = csr_array((graph.weights, (rows, columns)), shape=(node_count, node_count))
    weights.eliminate_zeros()
    has_self_weight = np.isin(np.arange(node_count), rows[rows == columns])
    return Topology(names, normalize_user_weights(weights, has_self_weight, names))


def _match_nodes(
    nodes: list[Hashable], source_name: str, requested_names: tuple[str, ...] | None
) -> tuple[list[int], tuple[str, ...]]:
    """Return each worker's index in `nodes`, and the worker names."""
    labels = [str(node) for node in nodes]
    is_numbered = all(map(_INTEGER.fullmatch, labels))
    is_positional = is_numbered or all(map(_TUPLE.fullmatch, labels))
    if is_positional and set(labels) != set(requested_names or ()):
        if is_numbered:
            _check_numbering(sorted(map(int, labels)), source_name)
        if requested_names and len(requested_names) > len(nodes):
            raise InputError(
                f"{source_name} has {len(nodes)} workers, which omits "
                f"{format_list(requested_names[len(nodes) :])}; "
                f"add an edge for each of the {len(requested_names)} workers."
            )
        sort_keys = [list(map(int, _INTEGER.findall(label))) for label in labels]
        node_order = sorted(range(len(nodes)), key=sort_keys.__getitem__)
        return node_order, requested_names or make_default_names(len(nodes))
    indices = {name: index for index, name in enumerate(check_names(labels))}
    names = requested_names or tuple(sorted(indices))
    unknown_names = sorted(indices.keys() - set(names))
    if missing_names := [name for name in names if name not in indices]:
        hint = f" (but has {format_list(unknown_names)})" if unknown_names else ""
        raise InputError(
            f"{source_name} has no node for {format_list(missing_names)}{hint}; "
            "add an edge for every worker."
        )
    if unknown_names:
        raise InputError(
            f"{source_name} has unknown workers: {format_list(unknown_names)}; "
            "add them to the workers or remove them from the graph."
        )
    return [indices[name] for name in names], names


def _check_numbering(numbers: list[int], source_name: str) -> None:
    """Reject gaps: a skipped number is most likely a worker whose edges were omitted."""
    for expected, actual in enumerate(numbers, start=int(numbers[0] > 0)):
        if actual != expected:
            raise InputError(
                f"{source_name} has node {actual}, expected node {expected}; number the workers "
                "from 0 or 1 with no gaps, and add an edge for each."
            )
