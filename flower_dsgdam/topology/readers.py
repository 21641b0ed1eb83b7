"""Reading a graph from a file or from networkx."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from flower_dsgdam.errors import InputError
from flower_dsgdam.topology.generators import MAX_EDGES, check_size
from flower_dsgdam.topology.graph_spec import Edge, GraphSpec
from flower_dsgdam.topology.names import make_default_names
from flower_dsgdam.topology.text_formats import parse_graph_text, parse_weight
from flower_dsgdam.topology.topology import Topology

_MAX_FILE_BYTES = 100 * MAX_EDGES


def read_graph(path: Path) -> GraphSpec:
    """Read an edge list, a matrix, GraphML or a `topology.json`, detected from the content."""
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise InputError(
                f"{path} has {size:,} bytes, over the limit of {_MAX_FILE_BYTES:,} for a graph; "
                "check the path."
            )
        content = path.read_bytes()
        if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
            return _read_graphml(path)
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 text or CSV.") from error
    if text.lstrip().startswith("{"):
        return _convert_topology(Topology.from_json(text))
    return parse_graph_text(text, path)


def convert_networkx_graph(graph: "nx.Graph[Any]") -> GraphSpec:
    """Treat every edge as undirected, with its optional `weight` attribute."""
    check_size(len(graph), graph.number_of_edges())
    return GraphSpec.from_edges(_iter_edges(graph), nodes=graph)


def _iter_edges(graph: "nx.Graph[Any]") -> Iterator[Edge]:
    for source, target, attributes in graph.edges(data=True):
        value = attributes.get("weight")
        location = f"The edge from {source} to {target}"
        weight = None if value is None else parse_weight(str(value), location)
        yield Edge(source, target, weight, location)


def _read_graphml(path: Path) -> GraphSpec:
    try:
        graph = nx.read_graphml(path)
    except (ParseError, nx.NetworkXError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid GraphML ({error}); export it again.") from error
    return convert_networkx_graph(graph)


def _convert_topology(topology: Topology) -> GraphSpec:
    """Default names become indices, so that the graph can be reused with any worker names."""
    worker_count = len(topology.names)
    has_default_names = topology.names == make_default_names(worker_count)
    nodes = range(worker_count) if has_default_names else topology.names
    return GraphSpec.from_matrix(topology.weights, nodes)
