"""A small minimax problem, as a `Problem` and in NumPy for the reference implementations.

It is not quadratic, its shards differ in size, and y reaches its box constraint early.
"""

import numpy as np
import torch

from flower_dsgdam import Problem
from flower_dsgdam.oracles.sampler import Sampler
from flower_dsgdam.problems.quadratic import Vector

X_SIZE, Y_SIZE, BATCH_SIZE, SEED = 3, 2, 4, 7
X_START, Y_START = np.array([0.5, -0.25, 1.0]), np.array([0.125, -0.25])


def make_shard(worker):
    rng = np.random.default_rng(worker)
    return rng.normal(size=(9 + worker, X_SIZE)), rng.normal(1, size=(9 + worker, Y_SIZE))


class NonlinearProblem(Problem):
    """`f = (1 + tanh(aᵀx)) bᵀy + (aᵀx − 1)²/2 − ‖y‖²/2` for a row (a, b), with `|yᵢ| ≤ bound`."""

    def __init__(self, bound):
        self.bound = bound

    def data(self, worker, workers):
        return tuple(map(torch.tensor, make_shard(worker)))

    def variables(self):
        x = Vector(X_SIZE)
        x.weight.data = torch.tensor(X_START)
        return x, torch.tensor(Y_START)

    def loss(self, x, y, batch):
        a, b = batch
        h = a @ x.weight
        return ((1 + h.tanh()) * (b @ y) + (h - 1) ** 2 / 2).mean() - y @ y / 2

    def project(self, y):
        return y.clamp(-self.bound, self.bound)


class ReferenceContext:
    """The operations of a reference implementation. Counts gradients and bytes sent.

    From the package it takes only the mixing matrix, the shared random number and the sampler.
    """

    def __init__(self, weights, bound, coin):
        self.weights, self.bound, self.coin = weights, bound, coin
        self.workers = range(len(weights))
        self._shards = [make_shard(k) for k in self.workers]
        self.gradient_count = self.bytes_sent = self.projection_count = 0

    def get_initial_points(self):
        return [X_START for _ in self.workers], [Y_START for _ in self.workers]

    def get_batch(self, k, step, size=BATCH_SIZE, stream=0):
        a, b = self._shards[k]
        if size == "full":
            return a, b
        sampler = Sampler([range(len(a))], [k], SEED, torch.device("cpu"))
        first_step, block = sampler.get_index_block(step, size, stream)
        indices = block.indices[step - first_step, 0].numpy()
        return a[indices], b[indices]

    def compute_gradient(self, k, x, y, batch):
        """`∇ₓf` and `∇ᵧf` of worker k, whose loss is weighted by its row count."""
        a, b = batch
        self.gradient_count += len(a)
        h = a @ x
        weight = len(self._shards[k][0]) / np.mean([len(rows) for rows, _ in self._shards])
        grad_x = a.T @ ((b @ y) / np.cosh(h) ** 2 + h - 1) / len(a)
        return weight * grad_x, weight * (b.T @ (1 + np.tanh(h)) / len(a) - y)

    def mix(self, k, values):
        """`Σⱼ wₖⱼ vⱼ`."""
        neighbors = [j for j in self.workers if self.weights[k, j]]
        self.bytes_sent += sum(values[j].nbytes for j in neighbors if j != k)
        return sum(self.weights[k, j] * values[j] for j in neighbors)

    def average(self, values):
        """The exact mean, by a reduce and a broadcast on a spanning tree."""
        self.bytes_sent += 2 * (len(values) - 1) * values[0].nbytes
        return [sum(values) / len(values) for _ in values]

    def project(self, y):
        self.projection_count += bool((abs(y) > self.bound).any())
        return y.clip(-self.bound, self.bound)
