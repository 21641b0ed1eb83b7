"""The identity of a run. A resume, the handshake and a peer's restart all compare it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from flower_dsgdam.config.options import CLASS_OPTIONS, OPTIONS, RunConfig, Scope
from flower_dsgdam.config.stored_options import migrate_options, parse_markers

UNSET = "unset"


class Difference(NamedTuple):
    key: str
    expected: str
    actual: str


def find_differences(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[Difference]:
    candidates = (
        Difference(key, expected.get(key, UNSET), actual.get(key, UNSET))
        for key in sorted(expected.keys() | actual.keys())
    )
    return [entry for entry in candidates if entry.expected != entry.actual]


@dataclass(frozen=True)
class Fingerprint:
    config: RunConfig
    graph_digest: str
    objects: Mapping[str, str] = field(default_factory=dict)
    """A description of each Python object that no option can reproduce, by option."""
    shared_fields: Mapping[str, str] = field(default_factory=dict)
    """The resolved fields of the method and the problem. Their scope is `Scope.ALL`."""
    local_fields: Mapping[str, str] = field(default_factory=dict)
    """Values whose scope is `Scope.RESUME`, such as a problem object's undeclared attributes."""
    records_objects: bool = True
    """False for a run of release 0.1.0, which stored neither markers nor fields."""

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], graph_digest: str) -> Self:
        """Parses `options`, so that an option added since they were stored gets its default."""
        objects = parse_markers(options)
        values = {key: value for key, value in options.items() if key not in objects}
        return cls(RunConfig.from_options(migrate_options(values)), graph_digest, objects)

    def get_handshake_config(self, run_id: str) -> dict[str, str]:
        """What peers compare. `run_id` distinguishes runs that have the same options."""
        entries = self._format_options(Scope.PEERS)
        for key in CLASS_OPTIONS:
            # A user's file can be in a different directory on each host.
            entries[key] = entries[key].rpartition(":")[2]
        return entries | dict(self.shared_fields) | {"graph": self.graph_digest, "run": run_id}

    def find_resume_differences(self, stored: Self) -> list[Difference]:
        """The changes that prevent this run from continuing `stored`."""
        current = self if stored.records_objects else replace(self, objects=stored.objects)
        # A field that only one side has was added or removed by a new version of its class.
        field_keys = current._get_fields().keys() & stored._get_fields().keys()
        return find_differences(
            stored._get_resume_entries(field_keys), current._get_resume_entries(field_keys)
        )

    def _get_fields(self) -> dict[str, str]:
        return {**self.shared_fields, **self.local_fields}

    def _get_resume_entries(self, field_keys: set[str]) -> dict[str, str]:
        return (
            self._format_options(Scope.RESUME)
            | {key: _describe_object(key, text) for key, text in self.objects.items()}
            | {key: value for key, value in self._get_fields().items() if key in field_keys}
            | {"graph": self.graph_digest}
        )

    def _format_options(self, scope: Scope) -> dict[str, str]:
        return {
            key: str(value)
            if key.replace("-", "_") in OPTIONS
            else _normalize_hyperparameter(value)
            for key, value in self.config.to_options().items()
            if scope in RunConfig.get_scope(key)
        }


def _describe_object(key: str, description: str) -> str:
    """A problem's class decides the model. The type of data, such as tuple or list, does not."""
    class_name = description.partition("(")[0]
    return f"a Python object of class {class_name}" if key in CLASS_OPTIONS else "a Python object"


def _normalize_hyperparameter(value: Any) -> str:
    """The command line gives `"1"` where Python gives `1.0`."""
    if not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return str(float(value))
    return str(value)
