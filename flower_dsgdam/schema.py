"""The base class of values that are stored or sent to other processes. It does not import torch.

Each stored key is a string literal, so renaming an attribute cannot change a format. A schema
rejects unknown and missing keys, so a mismatch is an error and never a silent reset.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flower_dsgdam.errors import InputError


class Schema(BaseModel):
    """Constructed by attribute name, and read and written by stored key."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True)

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        return cls.model_validate(stored, by_name=False)

    @classmethod
    def parse(cls, stored: Any, source: object) -> Self:
        """`from_stored`, but raises an InputError that names `source` and the key."""
        try:
            return cls.from_stored(stored)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(
                f"The key '{'.'.join(map(str, detail['loc']))}' of {source} does not match its "
                f"format ({detail['msg']}); open it with the version that wrote it."
            ) from error

    def to_stored(self) -> dict[str, Any]:
        # mode="json" would corrupt dict keys that come from file names that are not UTF-8.
        return self.model_dump(by_alias=True)


def stored_as(key: str, **options: Any) -> Any:
    """Declares a field's stored key, as its default or in `Annotated`."""
    return Field(validation_alias=key, serialization_alias=key, **options)
