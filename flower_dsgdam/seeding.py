"""Counter-based random numbers, and scoped seeds for torch's global generators."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch
from torch import Tensor

CPU = torch.device("cpu")
_DEFAULT_GENERATORS_LOCK = threading.RLock()


def get_default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


@contextmanager
def fork_rng(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the CPU and `device` within the context, under a lock because peers may be threads."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(get_default_generator(device))
    with _DEFAULT_GENERATORS_LOCK:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


# SplitMix64's constants, as signed 64-bit integers.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def derive_seed(*keys: int) -> int:
    """A 63-bit hash of `keys`."""
    return int.from_bytes(blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def generate_random_bits(keys: Tensor, counters: Tensor) -> Tensor:
    """62 random bits for each pair of a key and a counter: SplitMix64, elementwise."""
    bits = keys + counters * _GOLDEN_GAMMA
    for shift, multiplier in _MIX_ROUNDS:
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)
        bits *= multiplier
    return bits.bitwise_right_shift_(2).bitwise_and_((1 << 62) - 1)
