import tracemalloc

import networkx as nx
import numpy as np
import pytest

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology import GENERATORS, make_topology


@pytest.mark.parametrize("worker_count", [1, 2, 3, 4, 7, 12])
@pytest.mark.parametrize("generator", GENERATORS)
def test_generators_have_metropolis_weights_and_spectral_gap(generator, worker_count):
    topology = make_topology(generator, worker_count)
    graph, expected = topology.graph, np.zeros((worker_count, worker_count))
    for source, target in graph.edges:
        row, column = topology.index(source), topology.index(target)
        expected[row, column] = expected[column, row] = 1 / (
            1 + max(graph.degree[source], graph.degree[target])
        )
    expected += np.diag(1 - expected.sum(axis=1))
    np.testing.assert_allclose(topology.weights.toarray(), expected, atol=1e-15)
    assert topology.weights.has_sorted_indices
    assert topology.spectral_gap > 0.02


@pytest.mark.parametrize(
    ("generator", "worker_count", "expected"),
    [
        ("ring", 6, nx.cycle_graph(6)),
        ("line", 6, nx.path_graph(6)),
        ("star", 6, nx.star_graph(5)),
        ("complete", 6, nx.complete_graph(6)),
        ("torus", 8, nx.grid_2d_graph(2, 4, periodic=True)),
        ("torus", 12, nx.grid_2d_graph(3, 4, periodic=True)),
        ("torus", 13, nx.circulant_graph(13, [1, 3])),
        ("exponential", 16, nx.circulant_graph(16, [1, 2, 4, 8])),
    ],
)
def test_generators_match_networkx(generator, worker_count, expected):
    assert make_topology(generator, worker_count).edges == make_topology(expected, None).edges


def test_random_graph_is_seeded_and_has_half_of_all_edges():
    first, repeated, other_seed = (make_topology("random", 60, seed) for seed in (1, 1, 2))
    assert first.edges == repeated.edges != other_seed.edges
    assert len(first.edges) == pytest.approx(60 * 59 / 4, rel=0.1)


def test_random_graph_is_resampled_until_connected():
    assert all(nx.is_connected(make_topology("random", 3, seed).graph) for seed in range(12))


def test_default_names_sort_in_worker_order():
    assert make_topology("ring", None).names == tuple(f"worker-{index}" for index in range(10))
    assert make_topology("ring", 11).names[9:] == ("worker-09", "worker-10")


def test_ring_memory_is_linear_in_worker_count():
    tracemalloc.start()
    serialized = make_topology("ring", 10_000).to_json()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30e6
    assert len(serialized) < 1e6


@pytest.mark.parametrize(
    ("spec", "worker_count", "message"),
    [
        ("rnig", 4, "did you mean 'ring'"),
        ("nowhere/graph.txt", 4, "Cannot read nowhere/graph.txt"),
        ("ring", 0, "workers must be between 1 and 20,000"),
        ("complete", 1_000_000, "workers must be between 1 and 20,000"),
        ("complete", 20_000, "over the limit of 1,000,000"),
        ("random", 20_000, "over the limit of 1,000,000"),
    ],
)
def test_make_topology_rejects_invalid_arguments(spec, worker_count, message):
    with pytest.raises(InputError, match=message):
        make_topology(spec, worker_count)
