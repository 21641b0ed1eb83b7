"""`origin.json`, which identifies the run in a stand-alone peer's run directory."""

from typing import Any, Literal, Self

from flower_dsgdam.schema import Schema, stored_as

ORIGIN_FILE = "origin.json"


class OriginSchema(Schema):
    format_version: Literal[1] = stored_as("format")
    peer_name: str = stored_as("device")
    run_id: str = stored_as("run")
    graph_digest: str = stored_as("graph")
    problem_code_digest: str | None = stored_as("problem's code", default=None)
    """Stored only for a problem from a file, and likewise for the algorithm."""
    algorithm_code_digest: str | None = stored_as("algorithm's code", default=None)
    options: dict[str, Any] = stored_as("options", exclude=True)
    """The bundle's options that a resume cannot change. Each is stored as a top-level key."""

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        if not isinstance(stored, dict):
            return super().from_stored(stored)
        values = {key: value for key, value in stored.items() if key in _ORIGIN_KEYS}
        options = {key: value for key, value in stored.items() if key not in _ORIGIN_KEYS}
        return super().from_stored(values | {"options": options})

    def to_stored(self) -> dict[str, Any]:
        return self.options | self.model_dump(by_alias=True, exclude_none=True)

    def get_identifiers(self) -> dict[str, str]:
        """The stored values that are not options."""
        return self.model_dump(by_alias=True, exclude_none=True, exclude={"format_version"})


_ORIGIN_KEYS = {
    field.serialization_alias
    for name, field in OriginSchema.model_fields.items()
    if name != "options"
}
