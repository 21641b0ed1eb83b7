"""Graph statistics, for `dsgdam topology` and the run report."""

import numpy as np

from flower_dsgdam.topology import Topology


def summarize_topology(topology: Topology) -> dict[str, str]:
    """The formatted size, degrees, diameter and spectrum, by label."""
    degrees = np.diff(topology.adjacency.indptr)
    min_degree, max_degree = degrees.min(), degrees.max()
    degree_range = f"{min_degree} to {max_degree}, mean {degrees.mean():.4g}"
    return {
        "workers": str(len(topology.names)),
        "edges": str(degrees.sum() // 2),
        "degrees": str(min_degree) if min_degree == max_degree else degree_range,
        "diameter": str(topology.diameter),
        "spectral gap": f"{topology.spectral_gap:.4g}",
        # Adding 0 converts −0.0 to 0.0.
        "least eigenvalue": f"{round(topology.min_eigenvalue, 10) + 0:.4g}",
    }
