"""Plots a topology as a node-link diagram, or a large one as its adjacency matrix."""

from collections.abc import Collection
from pathlib import Path

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from flower_dsgdam.atomic_files import atomic_replace
from flower_dsgdam.errors import InputError
from flower_dsgdam.report.plots import (
    COLORS,
    ERROR_COLOR,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    FloatArray,
)
from flower_dsgdam.topology import Topology
from flower_dsgdam.topology.names import make_default_names

_MAX_DRAWN_WORKERS, _MAX_DRAWN_EDGES, _MAX_LABELS = 120, 1000, 32
_MAX_MATRIX_RESOLUTION = 120
_SUFFIXES = (".png", ".svg", ".pdf")


def plot_topology(topology: Topology, unrepresented_workers: Collection[str] = ()) -> Figure:
    """Plot the graph, with `unrepresented_workers` in red."""
    figure = Figure(figsize=(4.8, 3.6))
    if len(topology.names) > _MAX_DRAWN_WORKERS or topology.adjacency.nnz > 2 * _MAX_DRAWN_EDGES:
        _draw_adjacency_matrix(figure.add_axes((0.12, 0.1, 0.76, 0.78)), topology)
    else:
        _draw_nodes(figure.add_axes((0, 0, 1, 1)), topology, unrepresented_workers)
    return figure


def save_topology_plot(topology: Topology, path: Path) -> None:
    """Write the plot in the format that the suffix of `path` specifies."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(f"--picture must end in one of {', '.join(_SUFFIXES)}, got '{path}'.")
    with atomic_replace(path) as temporary_path:
        plot_topology(topology).savefig(
            temporary_path, format=suffix[1:], dpi=200, bbox_inches="tight"
        )


def _compute_layout(topology: Topology) -> FloatArray:
    worker_count = len(topology.names)
    if worker_count == 1:
        return np.zeros((1, 2))
    if topology.adjacency.diagonal(1).all():
        # Consecutive workers are adjacent, so a circular layout in index order shows the structure.
        angles = 2 * np.pi * np.arange(worker_count) / worker_count
        return np.column_stack([np.sin(angles), np.cos(angles)])
    layout = nx.kamada_kawai_layout(topology.graph, weight=None)
    coordinates = np.array([layout[name] for name in topology.names])
    # The quadratic term breaks collinearity: a node between two others would hide their edge.
    return np.asarray(nx.rescale_layout(coordinates + 0.08 * coordinates[:, ::-1] ** 2))


def _draw_nodes(axes: Axes, topology: Topology, unrepresented_workers: Collection[str]) -> None:
    names, coordinates = topology.names, _compute_layout(topology)
    edges = [[topology.index(name) for name in edge] for edge in topology.edges] or [[0, 0]]
    # One line draws all edges: a NaN point after each edge breaks it.
    segments = np.concatenate([coordinates[edges], np.full((len(edges), 1, 2), np.nan)], axis=1)
    line_width = 1.2 if len(edges) < 80 else 0.4
    axes.plot(*segments.reshape(-1, 2).T, color="#9aa5b4", linewidth=line_width, zorder=1)
    has_default_names = names == make_default_names(len(names))
    has_labels = len(names) <= _MAX_LABELS
    colors = [ERROR_COLOR if name in unrepresented_workers else COLORS[0] for name in names]
    size = (340 if has_default_names else 110) if has_labels else 30
    axes.scatter(coordinates[:, 0], coordinates[:, 1], size, colors, edgecolors="white", zorder=2)
    for index, name in enumerate(names if has_labels else ()):
        x, y = coordinates[index]
        if has_default_names:
            axes.text(x, y, str(index), color="white", size=9, ha="center", va="center_baseline")
        else:
            axes.annotate(
                name if len(name) <= 16 else f"{name[:7]}…{name[-8:]}",
                (x, y),
                (0, 12 if y >= 0 else -12),
                textcoords="offset points",
                color=TEXT_COLOR,
                size=8.5,
                ha="center",
                va="center",
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1},
            )
    axes.set(xlim=(-1.64, 1.64), ylim=(-1.23, 1.23), xticks=[], yticks=[])
    axes.set_axis_off()


def _draw_adjacency_matrix(axes: Axes, topology: Topology) -> None:
    worker_count = len(topology.names)
    resolution = min(worker_count, _MAX_MATRIX_RESOLUTION)
    rows, columns = topology.adjacency.nonzero()
    image = np.zeros((resolution, resolution))
    image[rows * resolution // worker_count, columns * resolution // worker_count] = 1
    colormap = ListedColormap(["#f6f8fa", COLORS[0]])
    extent = (0, worker_count, worker_count, 0)
    axes.imshow(image, colormap, vmin=0, vmax=1, extent=extent, interpolation="none")
    axes.set_title("Adjacency matrix, by worker index", color=MUTED_COLOR, fontsize=9.5)
    axes.tick_params(length=0, labelsize=9, labelcolor=MUTED_COLOR)
    axes.spines[:].set_color(GRID_COLOR)
