"""Sends the quantized difference between a value and a reference copy of it.

Both ends of an edge mix the reference copies, so means and tracking sums stay exact.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flower_dsgdam.distributed.gossip import Gossip, Work
from flower_dsgdam.distributed.group_gossip import GroupGossip

BLOCK_SIZE = 64
"""Values that share one scale, which is sent as a bfloat16."""
LEVELS = {"int8": 127, "int4": 7}


class Compressor:
    """The reference copies of the local workers and of their remote neighbors."""

    def __init__(self, format_name: str) -> None:
        self._levels = LEVELS[format_name]
        self._packs_nibbles = format_name == "int4"
        self.reference_copies: dict[str, Tensor] = {}

    def encode(self, key: str, values: Tensor) -> Tensor:
        """Move the reference copy under `key` close to `values`, and return the update's bytes."""
        reference, size = self._get_reference(key, values), values.shape[-1]
        blocks = pad(values - reference, (0, -size % BLOCK_SIZE)).unflatten(-1, (-1, BLOCK_SIZE))
        low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        scales = (torch.maximum(high, -low) / self._levels).bfloat16()
        blocks /= scales.to(values.dtype).clamp(min=torch.finfo(torch.bfloat16).tiny)
        # A scale that was rounded down can give a code above the maximum level.
        blocks.round_().clamp_(-self._levels, self._levels)
        codes = (blocks + self._levels).to(torch.uint8)
        if self._packs_nibbles:
            codes = codes[..., : BLOCK_SIZE // 2].add(codes[..., BLOCK_SIZE // 2 :], alpha=16)
        reference += blocks.mul_(scales).flatten(-2)[..., :size]
        return torch.cat([codes, scales.view(torch.uint8)], -1)

    def decode(self, key: str, packed: Tensor, like: Tensor) -> Tensor:
        """Apply a neighbor's update to the reference copy under `key`, and return that copy."""
        codes, scales = packed[..., :-2], self.unpack_scales(packed)
        if self._packs_nibbles:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        blocks = codes.to(like.dtype).sub_(self._levels).mul_(scales)
        return self._get_reference(key, like).add_(blocks.flatten(-2)[..., : like.shape[-1]])

    @staticmethod
    def unpack_scales(packed: Tensor) -> Tensor:
        """A non-finite value makes the scale of its block non-finite."""
        return packed[..., -2:].contiguous().view(torch.bfloat16)

    def _get_reference(self, key: str, like: Tensor) -> Tensor:
        if key not in self.reference_copies:
            self.reference_copies[key] = torch.zeros_like(like)
        return self.reference_copies[key]


class _CompressedValues(NamedTuple):
    compressor: Compressor
    key: str
    data: Tensor

    def is_finite(self, data: Tensor) -> bool:
        return bool(self.compressor.unpack_scales(data).isfinite().all())

    def decode(self, neighbor: str, data: Tensor) -> Tensor:
        one_worker = self.compressor.reference_copies[self.key][..., :1, :]
        return self.compressor.decode(f"{self.key} {neighbor}", data, one_worker)


class CompressedGossip(Gossip):
    """Compresses the neighbor exchanges of another gossip. Averages stay exact."""

    def __init__(self, gossip: GroupGossip, format_name: str) -> None:
        self._gossip, self._compressor = gossip, Compressor(format_name)
        self._exchange_index = 0

    def begin_step(self) -> None:
        self._exchange_index = 0

    def start(self, values: Tensor, out: Tensor) -> Work:
        # The nth exchange of every step carries the same variables, so n identifies them.
        self._exchange_index += 1
        compressor, key = self._compressor, str(self._exchange_index)
        encoded = _CompressedValues(compressor, key, compressor.encode(key, values))
        return self._gossip.start(compressor.reference_copies[key], out, encoded)

    def average(self, values: Tensor) -> None:
        self._gossip.average(values)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._compressor.reference_copies)

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        self._compressor.reference_copies = dict(state_dict)
