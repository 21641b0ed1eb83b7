"""The keys of a fleet file. Each is a string literal, so renaming an attribute cannot change it."""

from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field

from flower_dsgdam.config.options import CoercedStr, StrictModel
from flower_dsgdam.schema import stored_as


class DeviceEntry(StrictModel):
    model_config = ConfigDict(validate_by_name=False)

    name: str = stored_as("name")
    advertised_address: str | None = stored_as("address", default=None)
    """None if the device only makes outgoing connections."""
    bind_address: str | None = stored_as("listen", default=None)
    data: str | None = stored_as("data", default=None)
    test: str | None = stored_as("test", default=None)
    torch_device: str | None = stored_as("device", default=None)
    memory_mb: Annotated[int, Field(ge=256)] | None = Field(
        default=None, validation_alias=AliasChoices("memory-mb", "memory_mb")
    )
    image: str | None = stored_as("image", default=None)
    kubernetes_node: str | None = stored_as("node", default=None)
    """By default, `name`."""


class FleetFile(StrictModel):
    model_config = ConfigDict(validate_by_name=False)

    name: str = stored_as("name", default="fleet")
    run_label: Annotated[CoercedStr, Field(max_length=50)] = stored_as("run", default="1")
    """A new value starts a new run with the same options."""
    experiment: dict[str, Any] | str = stored_as("experiment", default={})
    topology: str | list[tuple[str, str]] | None = stored_as("topology", default=None)
    image: str | None = stored_as("image", default=None)
    superlink: str | None = stored_as("superlink", default=None)
    devices: list[DeviceEntry] = stored_as("device", min_length=1)
