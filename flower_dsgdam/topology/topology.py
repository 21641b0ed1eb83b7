"""A graph of named workers with its mixing matrix."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, triu
from scipy.sparse.csgraph import connected_components, shortest_path

from flower_dsgdam.errors import InputError, format_suggestion
from flower_dsgdam.topology.generators import check_size
from flower_dsgdam.topology.names import check_names
from flower_dsgdam.topology.spectrum import compute_extreme_eigenvalues
from flower_dsgdam.topology.weights import (
    build_adjacency,
    check_weights,
    compute_metropolis_weights,
    get_edge_pairs,
)

_SOURCES_PER_CHUNK = 128
"""Bounds the memory of the distance matrix: 20 MB at the maximum worker count."""


class _StoredTopology(TypedDict):
    """The keys of `topology.json`."""

    names: list[str]
    weights: list[tuple[int, int, float]]


@dataclass(frozen=True, eq=False)
class Topology:
    """An undirected, connected communication graph and its mixing weights.

    Attributes
    ----------
    names
        The worker names, in index order.
    weights
        The mixing matrix W, in float64 with sorted indices. It must be symmetric and doubly
        stochastic, with a positive spectral gap.
    """

    names: tuple[str, ...]
    weights: csr_array

    def __post_init__(self) -> None:
        worker_count = len(self.names)
        check_size(worker_count)
        weights = csr_array(self.weights).astype(np.float64, copy=True)
        if weights.shape != (worker_count, worker_count):
            raise InputError(
                f"weights must have shape {(worker_count, worker_count)}, got {weights.shape}; "
                "specify a row and a column for each worker."
            )
        weights.sum_duplicates()
        weights.eliminate_zeros()
        object.__setattr__(self, "names", check_names(self.names))
        object.__setattr__(self, "weights", weights)
        check_weights(weights, self.names)

    def __repr__(self) -> str:
        return f"Topology({len(self.names)} workers, {self.adjacency.nnz // 2} edges)"

    def index(self, name: str) -> int:
        """The row index of worker `name` in W."""
        if name not in self._indices:
            raise InputError(
                f"The graph has no worker '{name}'; {format_suggestion(name, self.names)}"
            )
        return self._indices[name]

    def neighbors(self, name: str) -> dict[str, float]:
        """The mixing weight of each neighbor of `name`, in index order."""
        worker_index = self.index(name)
        row = slice(*self.weights.indptr[worker_index : worker_index + 2])
        entries = zip(self.weights.indices[row], self.weights.data[row], strict=True)
        return {
            self.names[column]: float(weight)
            for column, weight in entries
            if column != worker_index
        }

    @cached_property
    def edges(self) -> tuple[tuple[str, str], ...]:
        """Each edge once, with the lower-indexed worker first, in index order."""
        pairs = get_edge_pairs(self.weights).tolist()
        return tuple((self.names[row], self.names[column]) for row, column in pairs)

    @cached_property
    def graph(self) -> "nx.Graph[str]":
        """The networkx graph, with a `weight` attribute on each edge."""
        graph: nx.Graph[str] = nx.Graph()
        graph.add_nodes_from(self.names)
        weights = triu(self.weights, 1, format="csr").data.tolist()
        graph.add_weighted_edges_from(
            (*edge, weight) for edge, weight in zip(self.edges, weights, strict=True)
        )
        return graph

    @cached_property
    def adjacency(self) -> csr_array:
        """The adjacency matrix: 1 for each edge, in both directions."""
        return build_adjacency(len(self.names), get_edge_pairs(self.weights))

    @property
    def second_largest_eigenvalue_modulus(self) -> float:
        """λ, the second largest eigenvalue of W in modulus; 0 for one worker."""
        return max(map(abs, self._extreme_eigenvalues))

    @property
    def min_eigenvalue(self) -> float:
        """The minimum eigenvalue of W; 1 for one worker."""
        return self._extreme_eigenvalues[0] if len(self.names) > 1 else 1.0

    @property
    def spectral_gap(self) -> float:
        """1 − λ: the minimum fraction of the consensus error that one exchange removes."""
        return 1 - self.second_largest_eigenvalue_modulus

    @cached_property
    def diameter(self) -> int:
        """The exact diameter. It can take a search from every worker: O(workers × edges)."""
        if self.diameter_upper_bound <= 4 and self.adjacency.nnz > len(self.names) ** 2 / 16:
            return _compute_dense_diameter(self.adjacency)
        sources = np.arange(_find_rotation_period(self.adjacency))
        diameter = 0
        for start in range(0, len(sources), _SOURCES_PER_CHUNK):
            chunk = sources[start : start + _SOURCES_PER_CHUNK]
            diameter = max(diameter, self._compute_max_eccentricity(chunk))
            if diameter == self.diameter_upper_bound:
                break
        return diameter

    @cached_property
    def diameter_upper_bound(self) -> int:
        """At least the diameter and at most twice it, from a single search."""
        return min(2 * self._compute_max_eccentricity(np.arange(1)), len(self.names) - 1)

    def get_live_component(self, edges: Iterable[tuple[str, str]], worker: str) -> "Topology":
        """The connected component of `worker` in the subgraph that has only the live `edges`.

        Returns `self` if every edge is live, and otherwise a topology with Metropolis weights.
        """
        pairs = np.array([[self.index(name) for name in edge] for edge in edges], np.int64)
        live = csr_array(build_adjacency(len(self.names), pairs.reshape(-1, 2)) * self.adjacency)
        worker_index = self.index(worker)
        if live.nnz == self.adjacency.nnz:
            return self
        component_labels = connected_components(live, directed=False)[1]
        component = np.flatnonzero(component_labels == component_labels[worker_index])
        return Topology(
            tuple(self.names[index] for index in component),
            compute_metropolis_weights(live[component][:, component]),
        )

    def to_json(self) -> str:
        """Serialize the names, and the upper triangle of W as exact `[row, column, weight]`."""
        upper = triu(self.weights, format="csr").tocoo()
        entries = zip(upper.row.tolist(), upper.col.tolist(), upper.data.tolist(), strict=True)
        stored = _StoredTopology(names=list(self.names), weights=list(entries))
        return json.dumps(stored, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Topology":
        """The inverse of `to_json`."""
        try:
            stored: _StoredTopology = json.loads(text)
            if unknown_keys := set(stored) - _StoredTopology.__required_keys__:
                raise ValueError(f"unknown key {min(unknown_keys)!r}")
            names = tuple(map(str, stored["names"]))
            rows, columns, values = np.array(stored["weights"], np.float64).T
            upper = csr_array(
                (values, (rows.astype(np.int64), columns.astype(np.int64))),
                shape=(len(names), len(names)),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The JSON is not a stored topology ({error}); use a run's topology.json unchanged."
            ) from error
        return cls(names, csr_array(upper + triu(upper, 1).T))

    def _compute_max_eccentricity(self, sources: NDArray[np.int64]) -> int:
        return int(shortest_path(self.adjacency, "D", unweighted=True, indices=sources).max())

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _extreme_eigenvalues(self) -> tuple[float, float]:
        return compute_extreme_eigenvalues(self.weights)


def _compute_dense_diameter(adjacency: csr_array) -> int:
    """One matrix product per hop, which on a dense graph is far faster than the searches."""
    reached = np.eye(adjacency.shape[0], dtype=np.float32)
    one_hop, hop_count = reached + adjacency.astype(np.float32).toarray(), 0
    while not reached.all():
        reached, hop_count = np.sign(reached @ one_hop), hop_count + 1
    return hop_count


def _find_rotation_period(adjacency: csr_array) -> int:
    """A cyclic shift of the indices that maps the graph onto itself, or else the worker count.

    Eccentricities repeat with this period, so a ring needs one search and a torus one per column.
    """
    worker_count = adjacency.shape[0]
    for shift in adjacency.indices[: adjacency.indptr[1]][:4]:
        order = np.roll(np.arange(worker_count), shift)
        if not (adjacency[order][:, order] - adjacency).count_nonzero():
            return int(shift)
    return worker_count
