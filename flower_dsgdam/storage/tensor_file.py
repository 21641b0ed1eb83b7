"""Tensors and JSON metadata in one safetensors file, with a format version and a checksum."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from zlib import crc32

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from flower_dsgdam.atomic_files import atomic_replace
from flower_dsgdam.errors import InputError

FileType = Literal["model", "dual", "checkpoint"]

FORMAT_VERSIONS: dict[FileType, int] = {"model": 1, "dual": 1, "checkpoint": 1}
METADATA_KEY = "flower_dsgdam"
"""The only key of the safetensors metadata, because it writes several in no fixed order."""


class CorruptFileError(InputError):
    """A stored file fails its checksum, or cannot be parsed."""


@dataclass(frozen=True)
class TensorFile:
    """The tensors are contiguous and on the CPU, and no two share memory."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]

    @classmethod
    def from_copies(cls, tensors: Mapping[str, Tensor], **metadata: Any) -> Self:
        copies = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        return cls(copies, metadata)

    @classmethod
    def from_views(cls, tensors: Mapping[str, Tensor], **metadata: Any) -> Self:
        """Copies only where necessary, so the result can share memory with `tensors`."""
        views, storage_addresses = {}, set()
        for name, tensor in tensors.items():
            view = tensor.detach().cpu().contiguous()
            address = view.untyped_storage().data_ptr()
            views[name] = view.clone() if address in storage_addresses else view
            storage_addresses.add(address)
        return cls(views, metadata)

    def copy(self) -> Self:
        return self.from_copies(self.tensors, **self.metadata)

    def write(self, path: Path, file_type: FileType) -> None:
        metadata_json = json.dumps(self.metadata, sort_keys=True)
        header = {
            "kind": file_type,
            "version": FORMAT_VERSIONS[file_type],
            "crc32": self._compute_checksum(metadata_json),
        }
        file_metadata = {METADATA_KEY: f"{json.dumps(header)}\n{metadata_json}"}
        with atomic_replace(path) as temporary_path:
            try:
                save_file(self.tensors, temporary_path, file_metadata)
            except SafetensorError as error:
                raise OSError(str(error)) from error

    @classmethod
    def read(cls, path: Path, file_type: FileType) -> Self:
        if not path.is_file():
            raise InputError(
                f"There is no {file_type} file at {path}; specify the directory of a finished run."
            )
        try:
            # safetensors reports every file that it cannot open as missing.
            path.open("rb").close()
        except OSError as error:
            raise InputError(
                f"Cannot read {path} ({error.strerror}); check its permissions."
            ) from error
        try:
            with safe_open(path, "pt") as file:
                header_json, metadata_json = (file.metadata() or {})[METADATA_KEY].split("\n", 1)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            header, stored = json.loads(header_json), cls(tensors, json.loads(metadata_json))
            is_newer = header["version"] > FORMAT_VERSIONS[file_type]
            checksum = stored._compute_checksum(metadata_json)
            is_valid = header["kind"] == file_type and header["crc32"] == checksum
        except (SafetensorError, OSError, KeyError, ValueError, TypeError):
            is_newer = is_valid = False
        if is_newer:
            raise InputError(f"{path} was written by a newer flower_dsgdam; upgrade to open it.")
        if not is_valid:
            raise CorruptFileError(
                f"{path} is corrupt, or is not a flower_dsgdam {file_type} file."
            )
        return stored

    def _compute_checksum(self, metadata_json: str) -> int:
        checksum = crc32(metadata_json.encode())
        for name, tensor in sorted(self.tensors.items()):
            checksum = crc32(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode(), checksum)
            if tensor.numel():
                checksum = crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
        return checksum
