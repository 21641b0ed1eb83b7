import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csr_array

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology import Topology, make_topology

GRAPHS = {
    "small": nx.petersen_graph(),
    "bipartite": nx.complete_bipartite_graph(5, 5),
    "ring": nx.cycle_graph(311),
    "torus": nx.grid_2d_graph(5, 64, periodic=True),
    "star": nx.star_graph(310),
    "tree": nx.random_labeled_tree(320, seed=0),
    "barbell": nx.barbell_graph(20, 280),
    "expander": nx.random_regular_graph(3, 320, seed=0),
    "small world": nx.connected_watts_strogatz_graph(320, 4, 0.01, seed=0),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_spectrum_and_diameter_match_dense_reference(name):
    topology = make_topology(GRAPHS[name], None)
    eigenvalues = np.linalg.eigvalsh(topology.weights.toarray())
    assert topology.min_eigenvalue == pytest.approx(eigenvalues[0], abs=1e-6)
    assert topology.spectral_gap == pytest.approx(1 - np.abs(eigenvalues[:-1]).max(), rel=1e-5)
    assert topology.diameter == nx.diameter(GRAPHS[name])
    assert topology.diameter <= topology.diameter_upper_bound <= 2 * topology.diameter


def test_diameter_includes_sources_of_last_chunk():
    graph = nx.star_graph(297)
    graph.add_edges_from([(1, 298), (298, 299), (2, 300), (300, 301)])
    assert make_topology(graph).diameter == 6


def test_large_ring_matches_closed_form():
    ring = make_topology("ring", 10_000)
    assert ring.spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 10_000)), rel=1e-5)
    assert ring.min_eigenvalue == pytest.approx(-1 / 3)
    assert ring.diameter == 5000


def test_single_worker_has_trivial_spectrum_and_no_neighbors():
    topology = make_topology("ring", 1)
    assert (topology.second_largest_eigenvalue_modulus, topology.min_eigenvalue) == (0, 1)
    assert (topology.diameter, topology.diameter_upper_bound) == (0, 0)
    assert topology.neighbors("worker-0") == {}


def test_neighbors_are_in_index_order_and_exclude_self():
    ring = make_topology("ring", ["d", "c", "b", "a"])
    assert list(ring.neighbors("d").items()) == [("c", 1 / 3), ("a", 1 / 3)]


def test_json_round_trip_is_bitwise_identical():
    topology = make_topology("random", list("zyxwvutsr"), seed=3)
    reloaded = Topology.from_json(topology.to_json())
    assert reloaded.names == topology.names
    np.testing.assert_array_equal(reloaded.weights.toarray(), topology.weights.toarray())


def test_json_format_is_stable():
    expected = '{"names":["a","b"],"weights":[[0,0,0.5],[0,1,0.5],[1,1,0.5]]}'
    assert make_topology("line", ["a", "b"]).to_json() == expected


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"names":["a"],"weights":[[0,7,1]]}', '{"names":["a"],"weights":[[0,0,1]],"x":1}'],
)
def test_from_json_rejects_invalid_json(text):
    with pytest.raises(InputError, match="not a stored topology"):
        Topology.from_json(text)


def test_live_component_is_self_when_all_edges_are_live():
    ring = make_topology("ring", 5)
    assert ring.get_live_component([edge[::-1] for edge in ring.edges], "worker-2") is ring


def test_live_components_have_metropolis_weights():
    ring = make_topology("ring", list("fedcba"))
    live_edges = [("a", "f"), ("e", "f"), ("c", "b")]
    component = ring.get_live_component(live_edges, "a")
    assert component.names == ("f", "e", "a")
    np.testing.assert_allclose(component.weights.toarray() * 3, [[1, 1, 1], [1, 2, 0], [1, 0, 2]])
    assert ring.get_live_component(live_edges, "b").names == ("c", "b")
    assert ring.get_live_component(live_edges, "d").weights.toarray() == [[1]]


def test_live_component_ignores_edges_outside_topology():
    assert make_topology("line", list("abc")).get_live_component([("a", "c")], "a").names == ("a",)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([[0.6, 0.4], [0.5, 0.5]], "not symmetric"),
        ([[0.4, 0.4], [0.4, 0.4]], "a sum to 0.8"),
        ([[1.5, -0.5], [-0.5, 1.5]], "non-negative"),
        ([[np.nan, 0.5], [0.5, 0.5]], "finite"),
        ([[1, 0], [0, 1]], r"2 components: \[a\] \[b\]"),
        ([[0, 1], [1, 0]], "no spectral gap"),
        ([[1]], "weights must have shape"),
    ],
)
def test_invalid_weights_error_names_violated_property(weights, message):
    with pytest.raises(InputError, match=message):
        Topology(("a", "b"), csr_array(np.array(weights)))


@pytest.mark.parametrize("name", ["", "../up", "a b", "a_b", "-a", "a\n", "café", "a" * 64])
def test_worker_name_must_be_dns_label(name):
    with pytest.raises(InputError, match="worker name must be a DNS label"):
        make_topology("ring", [name])


def test_names_are_lowercased_and_must_stay_unique():
    assert make_topology(nx.Graph([("Pi", "hub")]), ["PI", "Hub"]).names == ("pi", "hub")
    with pytest.raises(InputError, match="'Pi' and 'pi'"):
        make_topology(nx.Graph([("Pi", "pi")]), None)


def test_numbered_nodes_take_worker_names_in_order():
    topology = make_topology(nx.Graph([(3, 1), (2, 3)]), ["x", "y", "hub"])
    assert topology.edges == (("x", "hub"), ("y", "hub"))


def test_tuple_nodes_get_default_names():
    graph = nx.Graph([(("site", 10), ("site", 2)), (("site", 2), ("site", 1))])
    assert make_topology(graph, None).edges == make_topology("line", 3).edges


@pytest.mark.parametrize(
    ("edges", "workers", "message"),
    [
        ([("a", "b")], ["a", "b", "c"], "no node for c;"),
        ([(0, 1)], ["a", "b", "c"], "omits c;"),
        ([("a", "b"), ("b", "c")], ["a", "b"], "unknown workers: c;"),
        ([(0, 1), (1, 2)], 5, "has 3 workers, but 5"),
        ([(0, 1), (1, 2)], ["a", "b"], "has 3 workers, but 2"),
        ([(0, 1), (1, 3)], None, "node 3, expected node 2"),
        ([(0, 1, {"weight": 0.5}), (1, 2)], None, "no weight between worker-1 and worker-2"),
        ([], None, "workers must be .* got 0"),
    ],
)
def test_graph_must_match_requested_workers(edges, workers, message):
    with pytest.raises(InputError, match=message):
        make_topology(nx.Graph(edges), workers)
