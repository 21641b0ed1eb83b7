"""A method's state as the executor holds it: named tensors whose addresses never change."""

from collections.abc import Mapping
from dataclasses import Field, field, fields, is_dataclass
from typing import Any, Protocol

from torch import Tensor

from flower_dsgdam.errors import InputError, RunError

_STORED_KEY = "stored_key"


class State(Protocol):
    """A dataclass whose fields are tensors. Checkpoints store them all."""

    @property
    def z(self) -> Tensor:
        """The current iterates of the local workers."""


def stored_as(key: str) -> Any:
    """A field of a state with a fixed key in checkpoints. By default the key is its name."""
    return field(metadata={_STORED_KEY: key})


class StateTensors:
    """The fields of a new state. A field that aliases another field is cloned."""

    def __init__(self, state: State) -> None:
        state_fields: tuple[Field[Any], ...] = fields(state) if is_dataclass(state) else ()
        tensors: dict[str, Tensor] = {f.name: getattr(state, f.name) for f in state_fields}
        values = {"z": getattr(state, "z", None)} | tensors
        invalid_fields = [
            f"{name}: {type(value).__name__}"
            for name, value in values.items()
            if not isinstance(value, Tensor)
        ]
        if not tensors or invalid_fields:
            detail = f" with {', '.join(invalid_fields)}" if tensors else ""
            raise InputError(
                "Method.init() must return a dataclass with an attribute z and only tensors as "
                f"fields, got {type(state).__name__}{detail}; store a counter in a tensor too."
            )
        addresses = set()
        for name, tensor in tensors.items():
            if tensor.data_ptr() in addresses:
                tensors[name] = tensor.clone()
                setattr(state, name, tensors[name])
            addresses.add(tensor.data_ptr())
        self._state, self._tensors = state, tensors
        self._keys = {f.name: f.metadata.get(_STORED_KEY, f.name) for f in state_fields}

    def copy_back(self, step_result: object) -> None:
        """Copy the fields that a step rebound, as in `state.z = …`, into the original tensors."""
        state = self._state
        if step_result is not None and step_result is not state:
            raise RunError(
                "Method.step() must modify its state in place and return None, "
                f"got {type(step_result).__name__}."
            )
        assigned = {
            # A field may have been assigned the old value of another.
            name: value.clone()
            for name, tensor in self._tensors.items()
            if (value := getattr(state, name)) is not tensor
        }
        for name, value in assigned.items():
            setattr(state, name, self._tensors[name].copy_(value))

    def state_dict(self) -> dict[str, Tensor]:
        return {self._keys[name]: tensor for name, tensor in self._tensors.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        tensors = self.state_dict()
        if state_dict.keys() != tensors.keys():
            raise InputError(
                f"The checkpoint has the state fields {sorted(state_dict)}, but the method has "
                f"{sorted(tensors)}; resume with the method that wrote it, or start a new run."
            )
        for key, tensor in tensors.items():
            tensor.copy_(state_dict[key])
