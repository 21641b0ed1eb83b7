"""Mixing matrices: Metropolis weights, user-specified weights, and convergence conditions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, triu
from scipy.sparse.csgraph import connected_components, shortest_path

from flower_dsgdam.errors import InputError, format_list

IndexPairs = NDArray[np.int64]  # [edges, 2] worker indices
_TOLERANCE = 1e-9


def build_adjacency(worker_count: int, pairs: IndexPairs) -> csr_array:
    """The symmetric 0/1 matrix of `pairs`, without self-loops or duplicates."""
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    rows, columns = np.concatenate([pairs, pairs[:, ::-1]]).T
    matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=(worker_count, worker_count))
    matrix.data[:] = 1
    return matrix


def get_edge_pairs(weights: csr_array) -> IndexPairs:
    """Each edge once, as (lower index, higher index), in sorted order."""
    return np.column_stack(triu(weights, 1, format="csr").nonzero()).astype(np.int64)


def compute_metropolis_weights(adjacency: csr_array) -> csr_array:
    """An edge has weight 1 / (1 + max degree of its endpoints); self-weights complete each row."""
    degrees = np.diff(adjacency.indptr)
    max_degrees = np.maximum(np.repeat(degrees, degrees), degrees[adjacency.indices])
    return _add_self_weights(
        csr_array(
            (1 / (1 + max_degrees), adjacency.indices, adjacency.indptr), shape=adjacency.shape
        )
    )


def _add_self_weights(edge_weights: csr_array) -> csr_array:
    remainders = 1 - edge_weights.sum(axis=1)
    return csr_array(
        edge_weights + diags_array(np.where(remainders > _TOLERANCE / 10, remainders, 0))
    )


def normalize_user_weights(
    weights: csr_array, has_self_weight: NDArray[np.bool_], names: Sequence[str]
) -> csr_array:
    """Make user-specified weights, which may be rounded, exactly symmetric and doubly stochastic.

    `has_self_weight` marks the workers with an explicit self-weight. For the others, it is 1 minus
    the sum of their edge weights.
    """
    _check_entries(weights, names)
    # The number of decimals in the weights bounds their rounding error.
    decimal_count = next(
        (n for n in range(2, 7) if np.allclose(weights.data.round(n), weights.data, rtol=0)), 6
    )
    rounding_error = 10.0**-decimal_count + _TOLERANCE
    _check_symmetric(weights, names, rounding_error)
    sums = weights.sum(axis=1)
    sum_tolerances = np.minimum(rounding_error * np.diff(weights.indptr), 0.05)
    _check_sums(np.where(has_self_weight, sums, np.maximum(sums, 1)), names, sum_tolerances)
    if has_self_weight.all():
        # Check before normalizing, which would turn the rounding residual into a self-weight.
        _check_spectral_gap(weights, names)
    edge_weights = csr_array((weights + weights.T) / 2 - diags_array(weights.diagonal()))
    max_row_sum = edge_weights.sum(axis=1).max()
    return _add_self_weights(
        edge_weights / max_row_sum if max_row_sum > 1 + _TOLERANCE / 10 else edge_weights
    )


def check_weights(weights: csr_array, names: Sequence[str]) -> None:
    """Reject a matrix that is not symmetric and doubly stochastic with a spectral gap."""
    _check_entries(weights, names)
    _check_symmetric(weights, names, _TOLERANCE / 1000)
    _check_sums(weights.sum(axis=1), names, _TOLERANCE)
    _check_spectral_gap(weights, names)


def _check_entries(weights: csr_array, names: Sequence[str]) -> None:
    entries = weights.tocoo()
    for index in np.flatnonzero(~np.isfinite(entries.data) | (entries.data < 0))[:1]:
        raise InputError(
            f"The weight from {names[entries.row[index]]} to {names[entries.col[index]]} is "
            f"{entries.data[index]:g}; weights must be finite and non-negative."
        )


def _check_symmetric(weights: csr_array, names: Sequence[str], tolerance: float) -> None:
    unequal = abs(weights - weights.T) > tolerance
    unidirectional = abs(weights.sign() - weights.T.sign()) > 0
    rows, columns = (unequal + unidirectional).nonzero()
    if len(rows):
        row, column = rows[0], columns[0]
        raise InputError(
            f"The weights are not symmetric: the weight from {names[row]} to {names[column]} is "
            f"{weights[row, column]:.12g}, and the reverse is {weights[column, row]:.12g}; "
            "make them equal."
        )


def _check_sums(
    sums: NDArray[np.float64], names: Sequence[str], tolerance: float | NDArray[np.float64]
) -> None:
    for row in np.flatnonzero(np.abs(sums - 1) > tolerance)[:1]:
        raise InputError(
            f"The weights are not doubly stochastic: those of {names[row]} sum to "
            f"{sums[row]:.10g}; make them sum to 1, or omit them to get Metropolis weights."
        )


def _check_spectral_gap(weights: csr_array, names: Sequence[str]) -> None:
    """A symmetric stochastic matrix has a spectral gap iff it is connected and aperiodic."""
    component_count, labels = connected_components(weights, directed=False)
    if component_count > 1:
        components: list[list[str]] = [[] for _ in range(component_count)]
        for name, label in zip(names, labels, strict=True):
            components[label].append(name)
        description = format_list(
            [f"[{format_list(component)}]" for component in components], separator=" "
        )
        raise InputError(
            f"The graph is disconnected, with {component_count} components: {description}; "
            "add edges that join them."
        )
    if not weights.diagonal().any():
        parity = shortest_path(weights, unweighted=True, indices=0) % 2
        rows, columns = weights.nonzero()
        if (parity[rows] != parity[columns]).all():
            raise InputError(
                "The weights have no spectral gap: the graph is bipartite and no worker has a "
                "self-weight, so gossip oscillates; add a self-weight to at least one worker."
            )
