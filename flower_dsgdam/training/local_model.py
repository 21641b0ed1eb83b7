"""The encoded rows and the module of one process. Both last as long as the encoding does."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from flower_dsgdam.data import Shards
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group import WorkerGroup
from flower_dsgdam.oracles.base import LocalShards, OracleInputs, StochasticOracle
from flower_dsgdam.oracles.factory import make_oracle
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.oracles.sampler import Sampler
from flower_dsgdam.problems.problem import DatasetStatistics
from flower_dsgdam.storage.saved_model import WarmStart
from flower_dsgdam.training.run_spec import RunSpec


@dataclass(frozen=True)
class LocalModel:
    encoding_digest: str
    shards: Shards
    module: MinimaxModule


def build_module(
    spec: RunSpec, statistics: DatasetStatistics, warm_start: WarmStart | None
) -> MinimaxModule:
    """The module at its initial weights, with a copy of the problem that knows `statistics`."""
    problem = copy(spec.problem)
    problem.population = statistics
    module = MinimaxModule(problem, spec.config.seed, spec.device, spec.dtype)
    if warm_start:
        module.load_weights(warm_start.weights, warm_start.dual)
    if spec.initial_weights:
        module.load_weights(spec.initial_weights, {})
    return module


def build_oracle(
    spec: RunSpec, model: LocalModel, group: WorkerGroup, buffers: Tensor, counters: Counters
) -> StochasticOracle:
    """The oracle of the live local workers. It takes ownership of their `buffers`."""
    config, module = spec.config, model.module
    ranges = [model.shards.train_ranges[name] for name in group.local_workers]
    worker_indices = [spec.topology.index(name) for name in group.local_workers]
    row_count = module.problem.population.rows
    shards = LocalShards(
        model.shards.train,
        Sampler(ranges, worker_indices, config.seed, module.device),
        [group.worker_count * len(rows) / row_count for rows in ranges],
        config.batch_size,
    )
    autocast_dtype = torch.bfloat16 if config.precision == "bfloat16" else None
    return make_oracle(OracleInputs(module, shards, buffers, counters, autocast_dtype))


def concatenate_ranges(ranges: Iterable[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(r.start, r.stop, r.step) for r in ranges]).to(device)
