"""Evaluates and exports the mean model. Every process calls these methods at the same step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from flower_dsgdam.data import EncodedDataset, Encoding
from flower_dsgdam.distributed.group import WorkerGroup
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.problems.supervised import SupervisedProblem
from flower_dsgdam.storage.saved_model import ModelMetadataSchema
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.local_model import LocalModel, concatenate_ranges
from flower_dsgdam.training.state import ModelState

Metrics = dict[str, float | None]
"""None stands for a non-finite value, which JSON cannot represent."""


class ExportedModel(NamedTuple):
    model: TensorFile
    dual: TensorFile


@dataclass(frozen=True)
class Evaluator:
    group: WorkerGroup
    local_model: LocalModel
    microbatch_size: int

    def evaluate(self, model: ModelState) -> Metrics:
        """The problem's metrics on the test rows of all workers."""
        shards = self.local_model.shards
        if shards.test is None:
            return {}
        test = self._make_shard(shards.test, self._get_test_ranges(len(shards.test)))
        with self._load(model) as module:
            metrics = module.problem.evaluate(module.x, module.y, test)
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def export(self, model: ModelState, encoding: Encoding) -> ExportedModel:
        """The contents of the model files, with the threshold fitted on all training rows."""
        shards = self.local_model.shards
        ranges = [shards.train_ranges[name] for name in self.group.local_workers]
        with self._load(model) as module:
            problem = module.problem
            name = problem.model if isinstance(problem, SupervisedProblem) else None
            train = self._make_shard(shards.train, ranges)
            weights = TensorFile.from_copies(problem.get_model(module.x).state_dict()).tensors
            metadata = ModelMetadataSchema(
                builtin_model=name if isinstance(name, str) else None,
                encoding_json=encoding.to_json(),
                threshold=problem.compute_threshold(module.x, train),
            )
            model_file = TensorFile(weights, metadata.to_stored())
            return ExportedModel(model_file, TensorFile.from_copies(module.dual_state_dict()))

    def _get_test_ranges(self, row_count: int) -> list[range]:
        group, test_ranges = self.group, self.local_model.shards.test_ranges
        if test_ranges is not None:
            return [test_ranges[name] for name in group.local_workers]
        if group.is_local:
            return [range(row_count)]
        # Every worker holds the same test rows, so each evaluates an equal part.
        bounds = [
            row_count * index // group.worker_count for index in range(group.worker_count + 1)
        ]
        indices = map(group.topology.index, group.local_workers)
        return [range(bounds[index], bounds[index + 1]) for index in indices]

    def _make_shard(self, dataset: EncodedDataset, ranges: list[range]) -> EvaluationShard:
        indices = concatenate_ranges(ranges, self.local_model.module.device)
        return EvaluationShard(dataset, indices, self.microbatch_size, self.group)

    @contextmanager
    def _load(self, model: ModelState) -> Iterator[MinimaxModule]:
        module = self.local_model.module.eval()
        try:
            module.bind_parameters(model.parameters[0])
            module.load_flat_buffers(model.buffers[0])
            with torch.no_grad():
                yield module
        finally:
            module.train()
