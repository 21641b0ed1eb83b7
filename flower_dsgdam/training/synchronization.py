"""Starts each generation from one state on all processes, also after a resume or a rollback."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flower_dsgdam.data import Encoding, LocalDataset, Shards
from flower_dsgdam.distributed.group import WorkerGroup
from flower_dsgdam.errors import InputError, format_list
from flower_dsgdam.metrics.evaluation_shard import EvaluationShard
from flower_dsgdam.oracles.minimax_module import MinimaxModule
from flower_dsgdam.problems.problem import DatasetStatistics
from flower_dsgdam.storage.saved_model import WarmStart
from flower_dsgdam.training import divergence
from flower_dsgdam.training.election import Election, run_election, validate_gathered
from flower_dsgdam.training.global_state import GlobalState, Progress
from flower_dsgdam.training.local_model import LocalModel, build_module, concatenate_ranges
from flower_dsgdam.training.run_spec import RunSpec, compute_digest
from flower_dsgdam.training.state import ModelState, TrainingState, WorkerStates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInputs:
    """What a process has loaded before it communicates."""

    spec: RunSpec
    dataset: LocalDataset
    warm_start: WarmStart | None


@dataclass(frozen=True)
class SyncResult:
    state: TrainingState
    """The previous state itself, if nothing has changed. Otherwise the method must start again."""
    model: LocalModel
    statistics: DatasetStatistics


def synchronize_state(
    group: WorkerGroup,
    inputs: RunInputs,
    previous: TrainingState | None,
    cached_model: LocalModel | None,
    diverged: bool,
) -> SyncResult:
    """The encoding, statistics, global state and model of all processes. Mutates no argument."""
    spec, election = inputs.spec, run_election(group, previous, diverged)
    global_state = election.leader_state or GlobalState()

    encoding = _synchronize_encoding(group, inputs, election, previous)
    encoding_digest = compute_digest(encoding.to_json())
    if previous and previous.global_state.encoding_digest != encoding_digest:
        previous = None
    model = (
        cached_model if cached_model and cached_model.encoding_digest == encoding_digest else None
    )
    shards = (
        model.shards
        if model
        else inputs.dataset.encode(encoding, device=spec.device, dtype=spec.dtype)
    )
    statistics, proportions = _reduce_statistics(group, spec, encoding, shards, global_state)
    if model is None:
        module = build_module(spec, statistics, inputs.warm_start)
        model = LocalModel(encoding_digest, shards, module)
    if previous:
        _check_state_fits(previous, model.module)

    membership_digest = compute_digest(group.topology.to_json(), statistics.rows, proportions)
    if (
        membership_digest == global_state.membership.membership_digest
        and election.all_states_valid
        and all(state == global_state for state in election.states.values())
    ):
        assert previous is not None
        return SyncResult(previous, model, statistics)

    if election.diverged:
        global_state = _roll_back(global_state, spec)
    _check_shapes_match(group, election, model.module)
    rollback_model, frozen = _broadcast_leader_model(group, election, model.module, previous)
    start = _average_source_models(group, election, previous, rollback_model)

    global_state = replace(
        _start_generation(global_state, spec, group, membership_digest),
        class_proportions=proportions,
        encoding_digest=encoding_digest,
    )
    if election.leader_state:
        _log_new_generation(global_state, group, election.diverged)
    names = group.local_workers
    parameters, buffers = (row.repeat(len(names), 1) for row in start)
    workers = WorkerStates(names, parameters, buffers)
    state = TrainingState(global_state, encoding, workers, rollback_model, frozen)
    return SyncResult(state, model, statistics)


def _synchronize_encoding(
    group: WorkerGroup, inputs: RunInputs, election: Election, previous: TrainingState | None
) -> Encoding:
    """The encoding is fitted once per run. A process that joins later gets the leader's."""
    if election.leader_state is None:
        if inputs.warm_start:
            return inputs.warm_start.encoding
        standardize = inputs.spec.config.preset != "paper"
        with validate_gathered(group):
            return inputs.dataset.fit_encoding(group, standardize=standardize)
    digests = {state and state.encoding_digest for state in election.states.values()}
    if previous and len(digests) == 1:
        return previous.encoding
    sent = previous.encoding.to_json() if previous and group.rank == election.leader else None
    with validate_gathered(group):
        return Encoding.from_json(group.all_gather_object(sent)[election.leader])


def _reduce_statistics(
    group: WorkerGroup, spec: RunSpec, encoding: Encoding, shards: Shards, state: GlobalState
) -> tuple[DatasetStatistics, list[float] | None]:
    """Also returns the class proportions in float64, which is how they are stored."""
    ranges = (shards.train_ranges[name] for name in group.local_workers)
    indices, classes = concatenate_ranges(ranges, spec.device), encoding.classes
    local_counts = torch.tensor([len(indices)])
    if classes:
        local_counts = shards.train.targets[indices].bincount(minlength=len(classes)).cpu()
    counts = group.all_reduce(local_counts).numpy()

    proportions: list[float] | None = (counts / counts.sum()).tolist() if classes else None
    if np.count_nonzero(counts) < 2 and state.class_proportions:
        # With one class left, the true proportions would make the objective constant.
        proportions = state.class_proportions
    shares = (
        torch.tensor(proportions, dtype=spec.dtype, device=spec.device) if proportions else None
    )
    statistics = DatasetStatistics(encoding.shape, int(counts.sum()), shares)
    train = EvaluationShard(shards.train, indices, len(indices), group)
    return spec.problem.extend_statistics(statistics, train), proportions


def _check_state_fits(state: TrainingState, module: MinimaxModule) -> None:
    if state.frozen_parameters is None:
        return
    stored = (state.workers.parameters.shape[1], len(state.frozen_parameters))
    actual = (sum(module.parameter_sizes), len(module.get_flat_frozen_parameters()))
    if stored != actual:
        raise InputError(
            f"The checkpoint belongs to another model: it has {stored[0]} trainable and "
            f"{stored[1]} frozen parameters, but this model has {actual[0]} and {actual[1]}; "
            "start a new run."
        )


def _check_shapes_match(group: WorkerGroup, election: Election, module: MinimaxModule) -> None:
    with validate_gathered(group):
        gathered = group.all_gather_object(module.get_shape_signature())
        shapes = {name: gathered[rank] for rank, name in election.names.items()}
    leader = election.names[election.leader]
    for name, shape in shapes.items():
        if shape != shapes[leader]:
            raise InputError(
                f"The model shape differs: {shapes[leader]} on {leader}, but {shape} on {name}; "
                "give every peer the same model."
            )


def _broadcast_leader_model(
    group: WorkerGroup, election: Election, module: MinimaxModule, previous: TrainingState | None
) -> tuple[ModelState, Tensor]:
    """The leader's rollback model and frozen parameters."""
    if previous:
        model, frozen = previous.rollback_model, previous.frozen_parameters
    else:
        model = ModelState(module.get_flat_parameters()[None], module.get_flat_buffers()[None])
        frozen = None
    if frozen is None:
        frozen = module.get_flat_frozen_parameters()
    parameters, buffers, frozen = (group.broadcast(t, election.leader) for t in (*model, frozen))
    return ModelState(parameters, buffers), frozen


def _average_source_models(
    group: WorkerGroup, election: Election, previous: TrainingState | None, fallback: ModelState
) -> ModelState:
    """The mean over the workers of the source ranks, or `fallback` if there are none."""
    if not election.source_ranks:
        return fallback
    if previous and group.rank in election.source_ranks:
        workers, live = previous.workers, set(group.local_workers)
        rows = [row for row, name in enumerate(workers.names) if name in live] or slice(None)
        local_rows = (workers.parameters[rows], workers.buffers[rows])
    else:
        local_rows = (fallback.parameters[:0], fallback.buffers[:0])
    count = int(group.all_reduce(torch.tensor([len(local_rows[0])])))
    return ModelState(*(group.all_reduce(t.sum(0, keepdim=True)) / count for t in local_rows))


def _roll_back(state: GlobalState, spec: RunSpec) -> GlobalState:
    rolled_back = divergence.roll_back(state.divergence, state.step, spec.has_explicit_step_size)
    warning = (
        f"The run was diverging by step {state.step}, so it rolled back to step "
        f"{rolled_back.rollback_step} and halved its step size."
    )
    return replace(
        state,
        progress=Progress(step=rolled_back.rollback_step),
        divergence=rolled_back,
        warnings=[*state.warnings, warning],
    )


def _start_generation(
    state: GlobalState, spec: RunSpec, group: WorkerGroup, membership_digest: str
) -> GlobalState:
    previous, step = state.membership, state.step
    membership = replace(
        previous.update_workers(spec.topology.names, group.topology.names, step),
        generation_id=compute_digest(previous.generation_id, membership_digest, step),
        generation_start_step=step,
        membership_digest=membership_digest,
    )
    return replace(state, membership=membership)


def _log_new_generation(state: GlobalState, group: WorkerGroup, rolled_back: bool) -> None:
    if rolled_back:
        log.warning("%s", state.warnings[-1])
        return
    inactive = state.membership.inactive_workers
    suffix = f", without {format_list(inactive, max_count=10)}" if inactive else ""
    log.info("Regrouped at step %d: %d workers%s.", state.step, group.worker_count, suffix)
