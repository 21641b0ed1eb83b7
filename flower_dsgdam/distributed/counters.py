"""The cost of a run: gradients, exchanges, bytes and time."""

from dataclasses import dataclass, fields


@dataclass(slots=True)
class Counters:
    """Counts the method's own work only, not evaluations or synchronization."""

    gradient_count: int = 0
    exchange_count: int = 0
    bytes_sent: int = 0
    train_seconds: float = 0.0

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(getattr(self, name) + getattr(other, name) for name in _NAMES))

    def __sub__(self, other: "Counters") -> "Counters":
        return Counters(*(getattr(self, name) - getattr(other, name) for name in _NAMES))

    def accumulate(self, other: "Counters") -> None:
        """Add in place, so that every holder of this object sees the sum."""
        for name in _NAMES:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_NAMES = tuple(field.name for field in fields(Counters))
