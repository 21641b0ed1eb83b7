"""The state that a process keeps between generations, and its form as a checkpoint."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from flower_dsgdam.data import Encoding
from flower_dsgdam.storage.checkpoint_schema import (
    GOSSIP_STATE_PREFIX,
    METHOD_STATE_PREFIX,
    CheckpointMetadataSchema,
    CheckpointTensorsSchema,
)
from flower_dsgdam.storage.tensor_file import TensorFile
from flower_dsgdam.training.global_state import GlobalState


class ModelState(NamedTuple):
    """One model's flat trainable parameters and flat buffers, each as one row."""

    parameters: Tensor
    buffers: Tensor


@dataclass(frozen=True)
class WorkerStates:
    """The state of the live local workers, with a row for each."""

    names: tuple[str, ...]
    parameters: Tensor
    """Each worker's model: the method's iterate, or the running average of its iterates."""
    buffers: Tensor
    method_state: dict[str, Tensor] = field(default_factory=dict)
    """By stored key."""
    gossip_state: dict[str, Tensor] = field(default_factory=dict)
    state_valid: bool = False
    """False before the method's `init`, and after an interrupted step or sync point."""


@dataclass(frozen=True)
class TrainingState:
    global_state: GlobalState
    encoding: Encoding
    workers: WorkerStates
    rollback_model: ModelState
    """The last mean model that a divergence check found stable."""
    frozen_parameters: Tensor | None = None
    """Flat. None where the module holds the only copy, since they can be large."""

    def to_checkpoint(self) -> TensorFile:
        """The result may share memory with the state."""
        workers = self.workers
        assert workers.state_valid
        assert self.frozen_parameters is not None
        common_tensors = CheckpointTensorsSchema(
            parameters=workers.parameters,
            buffers=workers.buffers,
            frozen_parameters=self.frozen_parameters,
            rollback_parameters=self.rollback_model.parameters,
            rollback_buffers=self.rollback_model.buffers,
        )
        tensors = {METHOD_STATE_PREFIX + key: value for key, value in workers.method_state.items()}
        tensors |= {GOSSIP_STATE_PREFIX + key: value for key, value in workers.gossip_state.items()}
        metadata = CheckpointMetadataSchema(
            global_state=self.global_state.to_schema(),
            worker_names=list(workers.names),
            encoding=self.encoding.to_json(),
        )
        return TensorFile.from_views(tensors | common_tensors.to_stored(), **metadata.to_stored())

    @classmethod
    def from_checkpoint(cls, checkpoint: TensorFile, device: torch.device) -> Self:
        """Moves the tensors out of `checkpoint`, so that they are never held twice."""
        tensors = {key: checkpoint.tensors.pop(key).to(device) for key in list(checkpoint.tensors)}
        method_state = _pop_prefixed(tensors, METHOD_STATE_PREFIX)
        gossip_state = _pop_prefixed(tensors, GOSSIP_STATE_PREFIX)
        metadata = CheckpointMetadataSchema.parse(checkpoint.metadata, "the checkpoint")
        common = CheckpointTensorsSchema.parse(tensors, "the checkpoint")
        names = tuple(metadata.worker_names)
        return cls(
            GlobalState.from_schema(metadata.global_state),
            Encoding.from_json(metadata.encoding),
            WorkerStates(
                names, common.parameters, common.buffers, method_state, gossip_state, True
            ),
            ModelState(common.rollback_parameters, common.rollback_buffers),
            common.frozen_parameters,
        )


def _pop_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    keys = [key for key in tensors if key.startswith(prefix)]
    return {key.removeprefix(prefix): tensors.pop(key) for key in keys}
