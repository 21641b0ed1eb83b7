"""The invariant of gradient tracking, mean(p) = mean(u), on any graph and with compression."""

from itertools import combinations

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec

TRACKING_METHODS = ["smoothed2-dsgdam", "dsgda", "dm-hsgd", "dm-gda", "dgda-vr", "dream"]
STEP_COUNT = 25

FEATURES = torch.randn(300, 70, generator=torch.Generator().manual_seed(0))
DATA = FEATURES, (FEATURES[:, 0] + FEATURES[:, 1] > 0.5).long()


@st.composite
def connected_graphs(draw):
    """A random tree plus random edges."""
    node_count = draw(st.integers(3, 9))
    tree = [(node, draw(st.integers(0, node - 1))) for node in range(1, node_count)]
    return nx.Graph(
        tree + draw(st.lists(st.sampled_from(list(combinations(range(node_count), 2)))))
    )


class RecordingCallback:
    def __init__(self, options):
        self.trainer = build_simulation_trainer(resolve_run_spec(options), [self])
        self.mean_errors, self.worker_differences = [], []

    def on_step_end(self, step):
        state = self.trainer.setup().executor.state_dict().method_state
        p, u = state["shared"][-1], state["u"]
        self.mean_errors.append(float((p.mean(0) - u.mean(0)).abs().max()))
        self.worker_differences.append(float((p - u).abs().max()))

    def on_evaluation(self, record):
        pass


@pytest.mark.parametrize("compress", ["none", "int8", "int4"])
@pytest.mark.parametrize("name", TRACKING_METHODS)
@settings(max_examples=8)
@given(graph=connected_graphs(), local_steps=st.integers(1, 4), seed=st.integers(0, 1000))
def test_tracker_mean_equals_estimate_mean_after_every_step(
    name, compress, graph, local_steps, seed
):
    callback = RecordingCallback(
        {"algorithm": name, "compress": compress, "topology": graph, "local_steps": local_steps}
        | {"data": DATA, "partition": "label", "batch_size": 5, "seed": seed}
        | {"steps": STEP_COUNT, "eval_every": STEP_COUNT, "precision": "float64"}
    )
    callback.trainer.run()
    assert len(callback.mean_errors) >= STEP_COUNT
    assert max(callback.mean_errors) < 1e-12
    # p and u differ on individual workers, so the equality is not trivial.
    assert max(callback.worker_differences) > 1e-2
