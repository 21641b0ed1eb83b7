"""The state that all workers hold identically after each synchronization or sync point."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from flower_dsgdam.algorithms.method import Smoothness
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.storage.checkpoint_schema import GlobalStateSchema
from flower_dsgdam.training.divergence import DivergenceState

REJOIN_WARMUP_STEPS = 100
"""How many steps a worker must take after it rejoins before the model counts as covering it."""


@dataclass(frozen=True)
class Progress:
    step: int = 0
    last_sync_step: int = -1


@dataclass(frozen=True)
class Membership:
    generation_id: str = ""
    generation_start_step: int = 0
    membership_digest: str = ""
    """Of the generation's graph, row count and class proportions."""
    regroup_count: int = -1
    """Generations after the first."""
    inactive_workers: list[str] = field(default_factory=list)
    rejoin_steps: dict[str, int] = field(default_factory=dict)
    """The step at which each worker that was once inactive rejoined."""

    def update_workers(self, configured: Sequence[str], live: Sequence[str], step: int) -> Self:
        live_names = set(live)
        rejoined = self.rejoin_steps | {name: step for name in self.inactive_workers if step > 0}
        return replace(
            self,
            regroup_count=self.regroup_count + 1,
            inactive_workers=[name for name in configured if name not in live_names],
            rejoin_steps={name: step for name, step in rejoined.items() if name in live_names},
        )


@dataclass(frozen=True)
class GlobalState:
    progress: Progress = field(default_factory=Progress)
    membership: Membership = field(default_factory=Membership)
    divergence: DivergenceState = field(default_factory=DivergenceState)
    totals: Counters = field(default_factory=Counters)
    """Of all workers, up to the last sync point."""
    encoding_digest: str = ""
    class_proportions: list[float] | None = None
    smoothness: Smoothness | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.progress.step

    def get_unrepresented_workers(self) -> list[str]:
        """The workers whose data the model does not reflect."""
        warmup_steps = min(REJOIN_WARMUP_STEPS, self.step // 10 + 1)
        rejoin_steps = self.membership.rejoin_steps
        warming_up = [
            name for name, step in rejoin_steps.items() if self.step - step < warmup_steps
        ]
        return sorted(self.membership.inactive_workers + warming_up)

    def to_schema(self) -> GlobalStateSchema:
        values = asdict(self)
        for name in _COMPONENT_CLASSES:
            values |= values.pop(name)
        return GlobalStateSchema(**values)

    @classmethod
    def from_schema(cls, schema: GlobalStateSchema) -> Self:
        values = schema.model_dump()
        for name, component_class in _COMPONENT_CLASSES.items():
            keys = asdict(component_class())
            values[name] = component_class(**{key: values.pop(key) for key in keys})
        values["smoothness"] = schema.smoothness and Smoothness(**values["smoothness"])
        return cls(**values)


_COMPONENT_CLASSES = {
    "progress": Progress,
    "membership": Membership,
    "divergence": DivergenceState,
    "totals": Counters,
}
"""The stored form is flat."""


def elect_leader(states: Mapping[str, GlobalState]) -> str:
    """The process that is furthest ahead in the generation that most processes come from.

    The highest step alone is not enough: an isolated peer advances faster, on its own rows only.
    """
    generation_sizes = Counter(state.membership.generation_id for state in states.values())

    def get_sort_key(name: str) -> tuple[bool, int, int, int]:
        state = states[name]
        size = generation_sizes[state.membership.generation_id]
        return state.step > 0, size, state.step, state.progress.last_sync_step

    return max(sorted(states), key=get_sort_key)
