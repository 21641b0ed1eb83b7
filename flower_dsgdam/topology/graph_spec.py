"""A user-specified graph, before its nodes are matched with workers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology.weights import IndexPairs


class Edge(NamedTuple):
    """An undirected edge. `location` identifies it in error messages."""

    source: Hashable
    target: Hashable
    weight: float | None
    location: str


@dataclass(frozen=True, eq=False)
class GraphSpec:
    """The entries of a weight matrix in coordinate format.

    Attributes
    ----------
    nodes
        The identifiers that the user gave the nodes.
    pairs
        Indices into `nodes`, for both directions of each edge and for each explicit self-weight.
    weights
        The weight of each pair, or NaN if it is unspecified.
    """

    nodes: list[Hashable]
    pairs: IndexPairs
    weights: NDArray[np.float64]

    @classmethod
    def from_edges(cls, edges: Iterable[Edge], nodes: Iterable[Hashable] = ()) -> Self:
        """From edges, which may repeat with the same weight. `nodes` may include isolated ones."""
        indices = {node: index for index, node in enumerate(nodes)}
        weights: dict[tuple[int, int], float | None] = {}
        for source, target, weight, location in edges:
            row = indices.setdefault(source, len(indices))
            column = indices.setdefault(target, len(indices))
            if (previous_weight := weights.get((row, column), weight)) != weight:
                raise InputError(
                    f"{location} sets the weight between {source} and {target} to {weight}, but "
                    f"it is already {previous_weight}; edges are undirected, so specify one weight."
                )
            weights[row, column] = weights[column, row] = weight
        pairs = np.array(list(weights), np.int64).reshape(-1, 2)
        return cls(list(indices), pairs, np.array(list(weights.values()), np.float64))

    @classmethod
    def from_matrix(cls, matrix: csr_array, nodes: Iterable[Hashable]) -> Self:
        """From a square matrix. Every diagonal entry is an explicit self-weight, even if zero."""
        entries = matrix.tocoo()
        edge_mask = entries.row != entries.col
        edge_pairs = np.column_stack([entries.row, entries.col])[edge_mask]
        self_pairs = np.column_stack(np.diag_indices(matrix.shape[0]))
        return cls(
            list(nodes),
            np.concatenate([edge_pairs, self_pairs]),
            np.concatenate([entries.data[edge_mask], matrix.diagonal()]),
        )
