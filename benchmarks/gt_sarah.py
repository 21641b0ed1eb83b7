"""decent-bench's GT-SARAH on logistic regression, run by an interpreter that has decent-bench.

The arguments are the worker, row and feature counts. Each line of stdin is a step count.
"""

import sys

import networkx as nx
import numpy as np
from decent_array import interoperability as arrays
from decent_bench.agents import Agent
from decent_bench.algorithms.p2p import GT_SARAH
from decent_bench.costs import LogisticRegressionCost
from decent_bench.networks import P2PNetwork

worker_count, row_count, feature_count = map(int, sys.argv[1:])
arrays.set_backend("numpy", "cpu")
inputs = np.random.default_rng(0).normal(size=(row_count, feature_count))
data = [(arrays.from_numpy(row), arrays.from_numpy(np.array([row[0] > 0.7]) * 1)) for row in inputs]
agents = [
    Agent(LogisticRegressionCost(data[worker::worker_count], 100)) for worker in range(worker_count)
]
network, method = P2PNetwork(nx.cycle_graph(worker_count), agents), GT_SARAH(num_local_steps=1)
method.run(network, 1)

for line in sys.stdin:
    # Only the inner steps, which take two gradients each: its full gradients are not timed.
    method.num_local_steps = int(line)
    method._inner_loop(network)
    print(flush=True)
