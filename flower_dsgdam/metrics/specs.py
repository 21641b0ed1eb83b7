"""The direction and the scale of a metric. Reports import this module, so it avoids torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from flower_dsgdam.errors import InputError


class MetricDirection(StrEnum):
    """Whether higher or lower values of a metric are better."""

    MAXIMIZE = "maximize"
    MINIMIZE = "minimize"
    NONE = "none"
    """Neither direction is known to be better, so the metric cannot rank runs."""


class MetricScale(StrEnum):
    """The range of a metric, which determines its number format and its plot axis."""

    LINEAR = "linear"
    UNIT_INTERVAL = "unit-interval"
    """In [0, 1], such as an accuracy."""
    LOGARITHMIC = "logarithmic"
    """Non-negative and spanning orders of magnitude, such as a distance to the solution."""


@dataclass(frozen=True)
class MetricSpec:
    """Describes the metric with the key `name`. Each enum may also be given by its value."""

    name: str
    direction: MetricDirection
    scale: MetricScale = MetricScale.LINEAR

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"MetricSpec name must be a non-empty string, got {self.name!r}.")
        for field_name, enum_class in (("direction", MetricDirection), ("scale", MetricScale)):
            value = getattr(self, field_name)
            try:
                object.__setattr__(self, field_name, enum_class(value))
            except ValueError:
                raise InputError(
                    f"{field_name} of the metric '{self.name}' must be one of "
                    f"{[member.value for member in enum_class]}, got {value!r}."
                ) from None


DIAGNOSTIC_SPECS = (
    MetricSpec("gradient_norm", MetricDirection.MINIMIZE, MetricScale.LOGARITHMIC),
    MetricSpec("consensus_error", MetricDirection.MINIMIZE, MetricScale.LOGARITHMIC),
)
"""The metrics that the trainer records for every problem."""


def resolve_metric_spec(name: str, declared_specs: Iterable[MetricSpec] = ()) -> MetricSpec:
    """The first declared spec for `name`, else a diagnostic's, else one inferred from the name."""
    for spec in (*declared_specs, *DIAGNOSTIC_SPECS):
        if spec.name == name:
            return spec
    tokens = set(name.split("_"))
    if tokens & {"auc", "accuracy"}:
        return MetricSpec(name, MetricDirection.MAXIMIZE, MetricScale.UNIT_INTERVAL)
    if tokens & {"norm", "distance"}:
        return MetricSpec(name, MetricDirection.MINIMIZE, MetricScale.LOGARITHMIC)
    return MetricSpec(name, MetricDirection.NONE)
