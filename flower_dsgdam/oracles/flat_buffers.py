"""A module's buffers as one float64 vector, which holds integer counters exactly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class FlatBuffers:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        # A buffer with an infinity, such as an attention mask, has no average, and needs none.
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers()
            if buffer.layout == torch.strided and (buffer.is_meta or buffer.isfinite().all())
        }
        # By name, because a layer may assign a new tensor to its buffer.
        self._locations = [
            (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in buffers
        ]
        self._sizes, self._device = [buffer.numel() for buffer in buffers.values()], device
        self._is_isolated = False

    def get_buffers(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._locations]

    def read(self) -> Tensor:
        parts = [buffer.detach().flatten() for buffer in self.get_buffers()]
        if self._is_isolated:
            parts = _convert_in_groups(parts, [torch.float64] * len(parts))
        return torch.cat([torch.zeros(0, dtype=torch.float64, device=self._device), *parts])

    def load(self, flat: Tensor) -> None:
        buffers = self.get_buffers()
        if not self._is_isolated:
            copy_from_flat(buffers, flat)
            return
        parts = _convert_in_groups(flat.split_with_sizes(self._sizes), [b.dtype for b in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.data = part.view(buffer.shape)

    @contextmanager
    def isolate(self) -> Iterator[None]:
        """In here, each `load` binds the buffers to new memory, so workers can run in parallel.

        That detaches a buffer from its views, so the original memory is restored afterwards.
        """
        originals = [(buffer, buffer.data) for buffer in self.get_buffers()]
        self._is_isolated = True
        try:
            yield
        finally:
            self._is_isolated = False
            for (layer, name), (buffer, data) in zip(self._locations, originals, strict=True):
                buffer.data = data
                setattr(layer, name, buffer)


def copy_from_flat(tensors: Sequence[Tensor], flat: Tensor) -> None:
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.data.copy_(_round_for(tensor.dtype, part).view_as(tensor))


def _convert_in_groups(parts: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Copies of `parts` in `dtypes`, with a few kernels for each conversion, not for each part."""
    converted = list(parts)
    conversions = [(part.dtype, dtype) for part, dtype in zip(parts, dtypes, strict=True)]
    for conversion in dict.fromkeys(conversions):
        indices = [index for index, other in enumerate(conversions) if other == conversion]
        group, dtype = [parts[index] for index in indices], conversion[1]
        joined = _round_for(dtype, torch.cat(group)).to(dtype)
        for index, part in zip(indices, joined.split([len(p) for p in group]), strict=True):
            converted[index] = part
    return converted


def _round_for(dtype: torch.dtype, values: Tensor) -> Tensor:
    """The mean of integer buffers need not be an integer."""
    return values if dtype.is_floating_point else values.round()
