"""Communication graphs, their mixing matrices and their spectral gaps."""

from flower_dsgdam.topology.factory import make_topology
from flower_dsgdam.topology.generators import GENERATORS
from flower_dsgdam.topology.topology import Topology

__all__ = ["GENERATORS", "Topology", "make_topology"]
