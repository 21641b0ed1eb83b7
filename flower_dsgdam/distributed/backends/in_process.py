"""All workers in one process, where mixing is a matrix product."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import networkx as nx
import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from flower_dsgdam.distributed.gossip import CompletedWork, Work
from flower_dsgdam.distributed.group import (
    EncodedValues,
    MembershipChangedError,
    NonFiniteError,
    Reductions,
    WorkerGroup,
    round_mixing_weight,
)
from flower_dsgdam.errors import RunError
from flower_dsgdam.topology import Topology

MAX_SPARSE_DENSITY = 1 / 16
"""The fraction of non-zero weights below which a sparse product is faster than a dense one."""


class InjectedFault(NamedTuple):
    """A worker (one name) or a link (two names) that is down for a range of steps."""

    names: tuple[str, ...]
    start: int
    stop: int | None


class InProcessGroup(WorkerGroup):
    """Its collectives return their arguments, so tensors never leave their device."""

    supports_capture = True

    def __init__(self, topology: Topology, end_step: int | None = None) -> None:
        super().__init__(topology, topology.names, rank=0)
        self._end_step = end_step
        self._matrix: Tensor | None = None

    def check_membership(self, step: int) -> None:
        if step == self._end_step:
            raise MembershipChangedError

    def neighbor_exchange(
        self, values: Tensor, out: Tensor, encoded: EncodedValues | None = None
    ) -> Work:
        if self._matrix is None:
            self._matrix = _build_mixing_operator(self.topology.weights, values)
        if values.is_cuda:
            with _disable_tf32():
                return CompletedWork(_multiply(self._matrix, values, out))
        return CompletedWork(_multiply(self._matrix, values, out))

    def all_reduce_coalesced(self, reductions: Reductions) -> dict[str, Tensor]:
        if not all(_is_finite(tensor) for tensor, _ in reductions.values()):
            raise NonFiniteError
        return {key: tensor for key, (tensor, _) in reductions.items()}

    def sum_workers(self, values: Tensor) -> Tensor:
        # Part of a step, so it skips the finiteness check, which would synchronize a GPU.
        return values.sum(-2, keepdim=True)

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        return self.all_reduce(tensor)

    def all_gather_object(self, value: Any) -> dict[int, Any]:
        return {self.rank: value}


def _is_finite(tensor: Tensor) -> bool:
    # NumPy needs one pass, where torch needs four.
    return bool((np.isfinite(tensor.numpy()) if tensor.is_cpu else tensor.isfinite()).all())


def _multiply(matrix: Tensor, values: Tensor, out: Tensor) -> Tensor:
    if matrix.layout == torch.strided:
        if values.dim() == 2:
            return torch.mm(matrix, values, out=out)
        return torch.bmm(matrix.expand(len(values), -1, -1), values, out=out)
    shape = (-1, *values.shape[-2:])
    for operand, result in zip(values.view(shape), out.view(shape), strict=True):
        result.addmm_(matrix, operand, beta=0)
    return out


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Users enable TF32 for their model. Its rounding would break the tracking sum."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "tf32"


def _build_mixing_operator(weights: csr_array, like: Tensor) -> Tensor:
    """`W − I`, with rows and columns that sum to exactly zero."""
    off_diagonal = csr_array(weights - diags_array(weights.diagonal()))
    off_diagonal.data = round_mixing_weight(off_diagonal.data, like)
    matrix = csr_array(off_diagonal - diags_array(off_diagonal.sum(axis=1)))
    if matrix.nnz >= MAX_SPARSE_DENSITY * matrix.shape[0] ** 2:
        return like.new_tensor(matrix.toarray())
    matrix.sort_indices()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        rows, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(rows, columns, values, matrix.shape).to(
            like.device, like.dtype
        )


class InProcessBackend:
    """The simulator's backend. Where faults partition the graph, it runs the largest component."""

    def __init__(self, topology: Topology, faults: Sequence[InjectedFault] = ()) -> None:
        self.topology, self.local_workers = topology, topology.names
        self._faults = faults

    def join_group(self, step: int) -> InProcessGroup:
        boundaries = (bound for fault in self._faults for bound in (fault.start, fault.stop))
        end_step = min((bound for bound in boundaries if bound and bound > step), default=None)
        return InProcessGroup(self._get_live_topology(step), end_step)

    def _get_live_topology(self, step: int) -> Topology:
        down = [
            names
            for names, start, stop in self._faults
            if start <= step and (stop is None or step < stop)
        ]
        if not down:
            return self.topology
        graph = nx.Graph(self.topology.graph)
        graph.remove_edges_from((names[0], names[1]) for names in down if len(names) == 2)
        graph.remove_nodes_from(names[0] for names in down if len(names) == 1)
        if not graph:
            raise RunError(f"The faults leave no worker at step {step}; keep at least one up.")
        components = [sorted(component) for component in nx.connected_components(graph)]
        return self.topology.get_live_component(graph.edges, max(components, key=len)[0])

    def start_new_generation(self) -> None:
        """There is no other process to notify."""

    def any_peer_finished(self) -> Literal[False]:
        return False
