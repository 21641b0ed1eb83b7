"""The first collective of a generation: gathers the global states, and elects a leader."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from flower_dsgdam.distributed.group import MembershipChangedError, WorkerGroup
from flower_dsgdam.errors import InputError, RunError
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.checkpoint_schema import GlobalStateSchema
from flower_dsgdam.training.global_state import GlobalState, elect_leader
from flower_dsgdam.training.state import TrainingState


class _RankStatus(Schema):
    name: str = stored_as("name")
    """Of the first worker of the process."""
    global_state: GlobalStateSchema | None = stored_as("global_state")
    diverged: bool = stored_as("diverged")
    state_valid: bool = stored_as("state_valid")


@dataclass(frozen=True)
class Election:
    """Identical on every process."""

    names: dict[int, str]
    """A worker of each rank, for messages."""
    states: dict[int, GlobalState | None]
    """By rank. None for a process that has not started."""
    leader: int
    all_states_valid: bool
    diverged: bool
    """Whether a process of the leader's generation has diverged."""
    source_ranks: list[int]
    """The processes whose models are recent enough to be averaged."""

    @property
    def leader_state(self) -> GlobalState | None:
        return self.states[self.leader]


def run_election(group: WorkerGroup, state: TrainingState | None, diverged: bool) -> Election:
    local_status = _RankStatus(
        name=group.local_workers[0],
        global_state=state.global_state.to_schema() if state else None,
        diverged=diverged,
        state_valid=state is not None and state.workers.state_valid and not diverged,
    )
    with validate_gathered(group):
        gathered = group.all_gather_object(local_status.to_stored())
        statuses = {rank: _RankStatus.from_stored(value) for rank, value in gathered.items()}
        ranks = {status.name: rank for rank, status in statuses.items()}
        if ranks[local_status.name] != group.rank or not ranks.keys() <= set(group.topology.names):
            raise KeyError("the gathered names are not those of the group")
    states = {
        rank: GlobalState.from_schema(status.global_state) if status.global_state else None
        for rank, status in statuses.items()
    }
    started = {name: rank_state for name, rank in ranks.items() if (rank_state := states[rank])}
    leader_name = elect_leader(started) if started else min(ranks)
    leader_state = started.get(leader_name) or GlobalState()
    # Within one generation, processes are a few steps apart; after a power loss, one checkpoint.
    last_sync_steps = {
        ranks[name]: rank_state.progress.last_sync_step
        for name, rank_state in started.items()
        if rank_state.membership.generation_id == leader_state.membership.generation_id
    }
    any_diverged = any(statuses[rank].diverged for rank in last_sync_steps)
    leader_sync_step = leader_state.progress.last_sync_step
    up_to_date = [rank for rank, step in last_sync_steps.items() if step == leader_sync_step]
    return Election(
        names={rank: status.name for rank, status in statuses.items()},
        states=states,
        leader=ranks[leader_name],
        all_states_valid=all(status.state_valid for status in statuses.values()),
        diverged=any_diverged,
        source_ranks=[] if any_diverged else up_to_date,
    )


@contextmanager
def validate_gathered(group: WorkerGroup) -> Iterator[None]:
    """Gathered objects are arbitrary JSON. Every process gets them and raises the same error."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        if isinstance(error, InputError) or group.is_local:
            raise
        # A process that exits before all have the objects would count as failed, and be dropped.
        with suppress(MembershipChangedError):
            group.barrier()
        raise RunError(
            f"A peer's synchronization message cannot be parsed ({type(error).__name__}); "
            "run the same version of flower_dsgdam on every device."
        ) from error
