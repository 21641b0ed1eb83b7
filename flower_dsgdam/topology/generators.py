"""Generators of the named graphs, which return index pairs, and the size limits of any graph."""

from collections.abc import Callable
from math import isqrt

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology.weights import IndexPairs, build_adjacency

MAX_WORKERS = 20_000
MAX_EDGES = 1_000_000


def check_size(worker_count: int, edge_count: int = 0) -> None:
    """Reject an empty or oversized graph before it is allocated."""
    if not 1 <= worker_count <= MAX_WORKERS:
        raise InputError(f"workers must be between 1 and {MAX_WORKERS:,}, got {worker_count:,}.")
    if edge_count > MAX_EDGES:
        raise InputError(
            f"The graph of {worker_count:,} workers has {edge_count:,} edges, over the limit of "
            f"{MAX_EDGES:,}; use fewer workers or a sparse graph such as 'exponential'."
        )


def _make_circulant(worker_count: int, offsets: list[int]) -> IndexPairs:
    sources = np.tile(np.arange(worker_count), len(offsets))
    return _stack_pairs(sources, (sources + np.repeat(offsets, worker_count)) % worker_count)


def _stack_pairs(sources: NDArray[np.integer], targets: NDArray[np.integer]) -> IndexPairs:
    return np.column_stack([sources.ravel(), targets.ravel()]).astype(np.int64)


def _make_ring(worker_count: int, seed: int) -> IndexPairs:
    return _make_circulant(worker_count, [1])


def _make_line(worker_count: int, seed: int) -> IndexPairs:
    return _stack_pairs(np.arange(worker_count - 1), np.arange(1, worker_count))


def _make_torus(worker_count: int, seed: int) -> IndexPairs:
    row_count = max(
        divisor for divisor in range(1, isqrt(worker_count) + 1) if worker_count % divisor == 0
    )
    if row_count == 1:
        # A prime count has no grid. This circulant graph, a helix, also has degree four.
        return _make_circulant(worker_count, [1, isqrt(worker_count)])
    grid = np.arange(worker_count).reshape(row_count, -1)
    return np.concatenate([_stack_pairs(grid, np.roll(grid, 1, axis)) for axis in (0, 1)])


def _make_random(worker_count: int, seed: int) -> IndexPairs:
    check_size(worker_count, worker_count * (worker_count - 1) // 4)
    rng = np.random.default_rng(seed % 2**64)
    candidates = _stack_pairs(*np.triu_indices(worker_count, 1))
    while True:
        pairs = candidates[rng.random(len(candidates)) < 0.5]
        if connected_components(build_adjacency(worker_count, pairs), directed=False)[0] == 1:
            return pairs


def _make_complete(worker_count: int, seed: int) -> IndexPairs:
    check_size(worker_count, worker_count * (worker_count - 1) // 2)
    return _stack_pairs(*np.triu_indices(worker_count, 1))


def _make_star(worker_count: int, seed: int) -> IndexPairs:
    return _stack_pairs(np.zeros(worker_count - 1, np.int64), np.arange(1, worker_count))


def _make_exponential(worker_count: int, seed: int) -> IndexPairs:
    return _make_circulant(
        worker_count, [2**power for power in range((worker_count - 1).bit_length())]
    )


GENERATORS: dict[str, Callable[[int, int], IndexPairs]] = {
    "ring": _make_ring,
    "line": _make_line,
    "torus": _make_torus,
    "random": _make_random,
    "complete": _make_complete,
    "star": _make_star,
    "exponential": _make_exponential,
}
