"""The reductions between two steps: the mean model, its norms, the counters, and two votes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flower_dsgdam.algorithms.oracle import UNIT_WEIGHT, BatchKey
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group import ReduceOp, Reductions, WorkerGroup
from flower_dsgdam.oracles.base import StochasticOracle
from flower_dsgdam.training.divergence import Norms
from flower_dsgdam.training.state import ModelState, WorkerStates

REDUCE_CHUNK_SIZE = 1 << 21
"""Columns per reduction, which may copy its tensors several times."""


class SyncReport(NamedTuple):
    """What one process reports at a sync point, or the reduction over all processes."""

    counters: Counters
    """Since the previous sync point."""
    stop_requested: bool
    checkpoint_throttled: bool


@dataclass(frozen=True)
class SyncPoint:
    """Identical on every process."""

    mean_model: ModelState
    norms: Norms
    report: SyncReport


def run_sync_point(
    group: WorkerGroup,
    oracle: StochasticOracle,
    probe_batch: BatchKey,
    workers: WorkerStates,
    report: SyncReport,
) -> SyncPoint:
    """Writes only to the oracle's scratch tensors."""
    z, (point, field) = workers.parameters, oracle.scratch
    mean = torch.empty_like(z[:1])
    buffer_sums = {"buffers": (workers.buffers.sum(0, keepdim=True), ReduceOp.SUM)}
    buffers = _all_reduce_mean(group, z, mean, buffer_sums)["buffers"] / group.worker_count

    square_distances = float(torch.sub(z, mean, out=point).norm(dim=1).double().square().sum())
    with oracle.measurement_mode():
        oracle.add_fields(field.zero_(), probe_batch, (UNIT_WEIGHT, point.copy_(mean)))
    mean_field = field[:1]
    totals = _all_reduce_mean(group, field, mean_field, _pack(report, square_distances))
    report, square_distances = _unpack(totals)

    # At the boundary of the feasible set, the norm is that of a projected step.
    x_size = oracle.x_size
    projected = oracle.project(torch.sub(mean, mean_field, out=point[:1]))
    mean_field[:, x_size:] = mean[:, x_size:] - projected[:, x_size:]
    norms = Norms(compute_norm(mean_field), math.sqrt(square_distances / group.worker_count))
    return SyncPoint(ModelState(mean, buffers), norms, report)


def _pack(report: SyncReport, square_distances: float) -> Reductions:
    counters = report.counters
    sums = [counters.gradient_count, counters.bytes_sent, square_distances]
    votes = [report.stop_requested, report.checkpoint_throttled]
    maxima = [counters.exchange_count, counters.train_seconds, *votes]
    return {
        "sums": (torch.tensor(sums, dtype=torch.float64), ReduceOp.SUM),
        "maxima": (torch.tensor(maxima, dtype=torch.float64), ReduceOp.MAX),
    }


def _unpack(totals: dict[str, Tensor]) -> tuple[SyncReport, float]:
    gradient_count, bytes_sent, square_distances = totals["sums"].tolist()
    exchange_count, train_seconds, stop_requested, throttled = totals["maxima"].tolist()
    counters = Counters(int(gradient_count), int(exchange_count), int(bytes_sent), train_seconds)
    return SyncReport(counters, bool(stop_requested), bool(throttled)), square_distances


def _all_reduce_mean(
    group: WorkerGroup, rows: Tensor, out: Tensor, coalesced: Reductions
) -> dict[str, Tensor]:
    """Write the mean of `rows` over all workers to `out`. `coalesced` shares its round trip."""
    chunks = (tensor.split(REDUCE_CHUNK_SIZE, 1) for tensor in (rows, out))
    for chunk, out_chunk in zip(*chunks, strict=True):
        local_sum = chunk.sum(0, keepdim=True)
        totals = group.all_reduce_coalesced({"rows": (local_sum, ReduceOp.SUM), **coalesced})
        torch.div(totals["rows"], group.worker_count, out=out_chunk)
    return totals


def compute_norm(row: Tensor) -> float:
    """In float64, a chunk at a time, so that no float64 copy of a large model is made."""
    chunks = row.split(REDUCE_CHUNK_SIZE, 1)
    return math.hypot(*(torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in chunks))
