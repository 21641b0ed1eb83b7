"""The collectives and the trainer, for processes that hold different numbers of workers."""

import pytest
import torch

from flower_dsgdam import simulate
from flower_dsgdam.distributed.backends.in_process import InProcessGroup
from flower_dsgdam.distributed.group import NonFiniteError, ReduceOp
from flower_dsgdam.topology import make_topology
from flower_dsgdam.training.run_spec import resolve_run_spec
from flower_dsgdam.training.trainer import Trainer
from tests.support.thread_group import run_ranks

RING = make_topology("ring", 6)


def make_placement(*worker_indices):
    return [[RING.names[index] for index in indices] for indices in worker_indices]


def test_collectives_give_every_rank_the_same_result():
    def run_collectives(group):
        value = torch.tensor([group.rank + 1.0, -group.rank])
        group.barrier()
        return (
            group.all_reduce(value).tolist(),
            group.all_reduce(value, ReduceOp.MAX).tolist(),
            group.broadcast(value, src=2).tolist(),
            group.sum_workers(torch.ones(len(group.local_workers), 2)).tolist(),
            group.all_gather_object({"worker_count": len(group.local_workers)}),
        )

    gathered = {rank: {"worker_count": count} for rank, count in enumerate([2, 0, 4])}
    for future in run_ranks(RING, make_placement([0, 3], [], [1, 2, 4, 5]), run_collectives):
        assert future.result() == ([6, -3], [3, 0], [3, -2], [[6, 6]], gathered)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_all_reduce_rejects_non_finite_values(value):
    with pytest.raises(NonFiniteError):
        InProcessGroup(RING).all_reduce(torch.tensor([1, value]))
    (future,) = run_ranks(RING, [RING.names], lambda group: group.all_reduce(torch.tensor(value)))
    assert isinstance(future.exception(), NonFiniteError)


@pytest.mark.parametrize(
    "options",
    [{}, {"compress": "int8"}, {"algorithm": "local-sgda"}, {"problem": "robust"}],
    ids=str,
)
def test_trainer_reaches_the_simulator_result_under_any_placement(blobs, options):
    data = blobs[0], blobs[1].clamp(max=1)
    options = options | {"data": data, "workers": 6, "steps": 20, "precision": "float64"}
    options |= {"eval_every": 10}

    def train(group):
        spec = resolve_run_spec(options)
        return Trainer(spec, spec.load_dataset(group.local_workers), group).run()

    expected = simulate(**options)
    for future in run_ranks(RING, make_placement([1, 4], [0], [2, 3, 5]), train):
        result = future.result()
        # The test group does not round its mixing weights, and adds in another order.
        torch.testing.assert_close(result.model.tensors, expected.weights, rtol=0, atol=1e-9)
        for key in ("gradients", "exchanges", "bytes_sent"):
            assert result.summary.to_stored()[key] == expected.summary[key]
