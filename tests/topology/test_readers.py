from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology import make_topology

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "topologies"
LINE_WEIGHTS = [[0.75, 0.25, 0], [0.25, 0.25, 0.5], [0, 0.5, 0.5]]


@pytest.fixture
def read_topology(tmp_path):
    def read_topology(content, workers=None):
        path = tmp_path / "graph.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_topology(str(path), workers)

    return read_topology


def format_ring_matrix(worker_count, self_weight, edge_weight):
    return "\n".join(
        " ".join(np.roll([self_weight, edge_weight, *["0"] * (worker_count - 3), edge_weight], row))
        for row in range(worker_count)
    )


@pytest.mark.parametrize("path", sorted(EXAMPLE_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_example_files_load(path):
    topology = make_topology(path, None)
    assert topology.spectral_gap > 0.01
    if path.stem.startswith("paper-"):
        _, generator, workers = path.stem.split("-")
        assert topology.to_json() == make_topology(generator, int(workers)).to_json()


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2",
        "# a line\n\n3\t2  # last\n1 2\n2 1\n",
        "\ufeffSource,Target\r\n0,1\r\n1,2\r\n,\r\n",
        '"0", "1"\n"1", "2"',
        "0.0e+00 1.0e+00\n1.0e+00 2.0e+00",
        "0 1\n1,2",
        "0 1 {}\n1 2 {}",
        "0 1 1\n1 2 1",
        "#source,target\n#N/A rows were removed\n0,1\n1,2",
        "node 1\tnode 2\n0\t1\n1 2",
        "0 1 0\n1 0 1\n0 1 0",
    ],
)
def test_unweighted_edges_get_metropolis_weights(read_topology, text):
    assert read_topology(text).to_json() == make_topology("line", 3).to_json()


@pytest.mark.parametrize(
    "text",
    [
        "0 1 0.25\n1 2 0.5",
        "0 1 1/4\n1 2 1/2\n0 0 3/4",
        "0 1 0,25\n1 2 0,5",
        "0\t1\t25%\n1\t2\t50%",
        "a b {'weight': 0.25}\nb c {'weight': 0.5}",
        "weight,note,to,from\n0.25,slow link,b,a\n0.5,,c,b",
        "source\ttarget\tnote\tweight\na\tb\tslow link\t0.25\nb\tc\tline 2\t0.5",
        "# links\nlink note\tto\tfrom\tweight\nold; slow\tb\ta\t0,25\n\tc\tb\t0,5",
        "0.75 0.25 0\n0.25 0.25 0.5\n0 0.5 0.5",
        "sep=;\n0,75;0,25;0;\n0,25;0,25;0,5;\n0;0,5;0,5;",
        '"0,75","0,25",0\n"0,25","0,25","0,5"\n0,"0,5","0,5"',
        ",0,1,2\n0,.75,.25,0\n1,.25,.25,.5\n2,0,.5,.5",
        "0,1,2\n.75,.25,0\n.25,.25,.5\n0,.5,.5",
        "\tC\tB\tA\nC\t.5\t.5\t0\nB\t.5\t.25\t.25\nA\t0\t.25\t.75",
        "a b c\n.75 .25 0\n.25 .25 .5\n0 .5 .5",
    ],
)
def test_explicit_weights_are_preserved_in_every_format(read_topology, text):
    np.testing.assert_array_equal(read_topology(text).weights.toarray(), LINE_WEIGHTS)


@pytest.mark.parametrize("text", ["0.5 0.5\n0.5 0.5", "0 1\n1 0", "0 1", "0 1 0.5"])
def test_two_worker_graph_parses_as_matrix_or_edge_list(read_topology, text):
    np.testing.assert_array_equal(read_topology(text).weights.toarray(), np.full((2, 2), 0.5))


@pytest.mark.parametrize("rounded_weight", ["0.33", "0.333", "0.334", "0.3333333"])
def test_rounded_weights_are_normalized(read_topology, rounded_weight):
    weights = read_topology(format_ring_matrix(6, rounded_weight, rounded_weight)).weights.toarray()
    np.testing.assert_allclose(weights.sum(axis=0), 1, atol=1e-14)
    assert weights[0, 1] == float(rounded_weight)


def test_odd_ring_needs_no_self_weight(read_topology):
    assert read_topology(format_ring_matrix(5, "0", "0.5")).spectral_gap == pytest.approx(
        1 - np.cos(np.pi / 5)
    )


def test_graphml_preserves_names_weights_and_grid_order(tmp_path):
    path = tmp_path / "graph.graphml"
    nx.write_graphml(nx.DiGraph([("c", "b", {"weight": 0.5}), ("a", "b", {"weight": 0.25})]), path)
    assert make_topology(path, None).names == ("a", "b", "c")
    np.testing.assert_array_equal(make_topology(path, None).weights.toarray(), LINE_WEIGHTS)
    nx.write_graphml(nx.grid_2d_graph(3, 11, periodic=True), path)
    assert make_topology(path, None).edges == make_topology("torus", 33).edges


def test_stored_topology_loads_as_graph_file(read_topology):
    stored = make_topology("random", 12, seed=5)
    reloaded = read_topology(stored.to_json())
    assert reloaded.names == stored.names
    np.testing.assert_allclose(reloaded.weights.toarray(), stored.weights.toarray(), atol=1e-15)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing", "has no edges"),
        ("0 1\n\n2\n", "Line 3 .* not an edge"),
        ("0 1 0.5\n1 2", "Line 2 .* every edge or for none"),
        ("0,1,0.5\n1,2,#N/A", "Line 2 .* weight '#N/A'"),
        ("source,target,weight\n0,1,\n1,2,0.5", "Line 2 .* weight ''"),
        ("0,1\n1,2\n#REF!,0", "Line 3 .* spreadsheet error #REF!"),
        ('source,target\n"#N/A",2\n0,1', "Line 2 .* spreadsheet error #N/A"),
        ("0;1\n#DIV/0!;2", "Line 2 .* spreadsheet error #DIV/0!"),
        ("0\t1\n#NAME?\t2", "Line 2 .* spreadsheet error #NAME"),
        ("source\ttarget\tnote\tweight\na\tb\tline 1", "Line 2 .* weight ''"),
        ("0 1 0.5\n1 0 0.4", "Line 2 .* to 0.4, but it is already 0.5"),
        ("0 1 -0.5", "non-negative"),
        ("0 1 3\n1 2 4", "worker-0 sum to 3"),
        ("a b\nc d", r"2 components: \[a, b\] \[c, d\]"),
        ("a ../b", "worker name must be a DNS label"),
        ("0.5 0.5 0\n0.5 0.5\n0 0 1", "Line 2 .* make the matrix square"),
        ("nan 0.5\n0.5 0.5", "Line 1 .* weight 'nan'"),
        ("My weights\n" + format_ring_matrix(4, ".5", ".25"), "Line 1 .* start it with #"),
        (",a,b\nb,.5,.5\na,.5,.5", "Line 2 .* same order"),
        ("0.6 0.4\n0.5 0.5", "not symmetric"),
        (format_ring_matrix(6, "0.3", "0.3"), "sum to 0.9;"),
        (format_ring_matrix(6, "0", "0.5"), "no spectral gap"),
        (format_ring_matrix(6, "0", "0.499"), "no spectral gap"),
        ("0 1 .5\n1 2 .5\n2 3 .5\n3 0 .5", "no spectral gap"),
        ("<graphml>\n<graph>\n</graphml>", "not valid GraphML .*line 3"),
        ("0 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_file_error_names_cause(read_topology, content, message):
    with pytest.raises(InputError, match=message):
        read_topology(content)
