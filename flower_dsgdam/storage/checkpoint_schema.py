"""The stored keys of a checkpoint."""

from typing import Any

from pydantic import ConfigDict
from torch import Tensor

from flower_dsgdam.schema import Schema, stored_as


class SmoothnessSchema(Schema):
    pooled: float = stored_as("pooled")
    local: float = stored_as("local")
    batch: float = stored_as("batch")


class GlobalStateSchema(Schema):
    step: int = stored_as("step")
    last_sync_step: int = stored_as("met")
    generation_id: str = stored_as("epoch")
    generation_start_step: int = stored_as("started")
    membership_digest: str = stored_as("line_up")
    regroup_count: int = stored_as("regroups")
    inactive_workers: list[str] = stored_as("absent")
    rejoin_steps: dict[str, int] = stored_as("returned")
    encoding_digest: str = stored_as("encoding")
    class_proportions: list[float] | None = stored_as("shares")
    smoothness: SmoothnessSchema | None = stored_as("smoothness")
    baseline_gradient_norm: float = stored_as("usual_norm")
    last_growth_ratio: float | None = stored_as("alarming_norm")
    rollback_step: int = stored_as("good_step")
    rollback_count: int = stored_as("backoffs")
    gradient_count: int = stored_as("gradients")
    exchange_count: int = stored_as("exchanges")
    bytes_sent: int = stored_as("bytes_sent")
    train_seconds: float = stored_as("seconds")
    warnings: list[str] = stored_as("remarks")


class CheckpointMetadataSchema(Schema):
    global_state: GlobalStateSchema = stored_as("standing")
    worker_names: list[str] = stored_as("workers")
    encoding: Any = stored_as("encoding")


class CheckpointTensorsSchema(Schema):
    """The tensors that every checkpoint has. The others have one of the two prefixes."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    parameters: Tensor = stored_as("points")
    buffers: Tensor = stored_as("statistics")
    frozen_parameters: Tensor = stored_as("constants")
    rollback_parameters: Tensor = stored_as("good point")
    rollback_buffers: Tensor = stored_as("good statistics")


METHOD_STATE_PREFIX = "state "
GOSSIP_STATE_PREFIX = "public "
