import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.distributed.compression import LEVELS, CompressedGossip, Compressor
from flower_dsgdam.distributed.counters import Counters
from flower_dsgdam.distributed.group_gossip import GroupGossip
from flower_dsgdam.topology import make_topology

COMPRESSION_TYPES = st.sampled_from(sorted(LEVELS))


def make_values(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(COMPRESSION_TYPES, st.integers(1, 200), st.integers(-20, 20))
def test_reference_copies_are_equal_and_within_one_quantization_step(
    compression, dimension, exponent
):
    sender, receiver, reference = Compressor(compression), Compressor(compression), 0
    for seed in range(3):
        values = make_values(seed, 2, dimension) * 10.0**exponent
        quantization_step = (values - reference).abs().max() / LEVELS[compression]
        reference = receiver.decode("v", sender.encode("v", values), values)
        assert torch.equal(reference, sender.reference_copies["v"])
        assert (reference - values).abs().max() <= quantization_step


@given(COMPRESSION_TYPES, st.integers(0, 99))
def test_compressed_mixing_preserves_the_mean_and_reaches_consensus(compression, seed):
    gossip = CompressedGossip(
        GroupGossip(InProcessGroup(make_topology("ring", 5)), Counters()), compression
    )
    values = make_values(seed, 5, 70).double()
    mean = values.mean(0)
    for _ in range(100):
        gossip.begin_step()
        gossip.mix(values, torch.empty_like(values))
    torch.testing.assert_close(values, mean.expand_as(values), rtol=0, atol=1e-9)


@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_value_gives_a_non_finite_scale(non_finite):
    values = torch.ones(100)
    values[70] = non_finite
    assert not Compressor.unpack_scales(Compressor("int4").encode("v", values)).isfinite().all()
