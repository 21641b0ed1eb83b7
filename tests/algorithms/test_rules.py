"""Every method, run in the simulator, against a reference implementation of its update rule."""

import math
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest

from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.seeding import derive_seed
from flower_dsgdam.training.run_spec import resolve_run_spec
from tests.algorithms import reference_implementations
from tests.algorithms.reference_problem import (
    BATCH_SIZE,
    SEED,
    X_SIZE,
    NonlinearProblem,
    ReferenceContext,
)

STEP_COUNT = 14
STEP_SIZES = {"step_size_x": 0.06, "step_size_y": 0.11}
STORM = {"storm_weight_x": 0.2, "storm_weight_y": 0.6, "first_batch_size": 7}
HYPERPARAMETERS = {
    "smoothed2-dsgdam": {
        "eta": 0.4,
        "beta_x": 0.15,
        "beta_y": 0.3,
        "beta_hat_x": 0.2,
        "beta_hat_y": 0.7,
        "gamma_x": 0.5,
        "gamma_y": 1.3,
        "rho_eta2_x": 0.1,
        "rho_eta2_y": 0.45,
        "first_batch_size": 7,
    },
    "dsgda": STEP_SIZES,
    "dm-hsgd": STEP_SIZES | STORM,
    "dm-gda": STEP_SIZES | STORM | {"eta": 0.4},
    "dgda-vr": STEP_SIZES | {"restart_every": 4, "large_batch_size": "full"},
    "dream": STEP_SIZES | {"restart_probability": 0.3, "large_batch_size": 8, "mix_rounds": 3},
    "smoothed-sagda": STEP_SIZES | {"gamma": 0.5, "beta_hat": 0.3},
    "local-sgda": STEP_SIZES | {"local_steps": 3, "decay": 0.1},
    "local-sgda-plus": STEP_SIZES | {"local_steps": 3, "snapshot_every": 6},
}
EXCHANGE_COUNTS = dict.fromkeys(METHODS, STEP_COUNT) | {
    "dm-hsgd": 2 * STEP_COUNT,
    "dream": 2 * 3 * STEP_COUNT,
    "smoothed-sagda": 0,
    "local-sgda": STEP_COUNT // 3,
    "local-sgda-plus": STEP_COUNT // 3,
}


def unpack_state(state):
    """A method's stacked state, with the papers' symbols and signs."""
    if "shared" in state:
        z, *z_hat, p = state["shared"].numpy()
        vectors = {("x", "y", 1): z, ("u", "v", -1): state["u"].numpy(), ("p", "q", -1): p}
    else:
        z_hat = [state["z_hat"].numpy()] if "z_hat" in state else []
        vectors = {("x", "y", 1): state["z"].numpy()}
    if z_hat:
        (vectors["x_hat", "y_hat", 1],) = z_hat
    primal = {symbol: vector[:, :X_SIZE] for (symbol, _, _), vector in vectors.items()}
    dual = {symbol: sign * vector[:, X_SIZE:] for (_, symbol, sign), vector in vectors.items()}
    return primal | dual


@pytest.mark.parametrize("bound", [math.inf, 0.26], ids=["free", "projected"])
@pytest.mark.parametrize("name", METHODS)
def test_method_matches_reference_iterates_and_costs(name, bound):
    graph = nx.empty_graph(1) if METHODS[name].max_workers else nx.lollipop_graph(3, 2)
    run_options = {
        "steps": STEP_COUNT,
        "batch_size": BATCH_SIZE,
        "seed": SEED,
        "precision": "float64",
    }
    spec = resolve_run_spec(
        {
            "algorithm": name,
            "problem": NonlinearProblem(bound),
            "topology": graph,
            **run_options,
            **HYPERPARAMETERS[name],
        }
    )
    trainer = build_simulation_trainer(spec)
    executor = trainer.setup().executor
    summary = trainer.run().summary.to_stored()
    actual = unpack_state(executor.state_dict().method_state)

    context = ReferenceContext(spec.topology.weights.toarray(), bound, draw_shared_random)
    run_reference = getattr(reference_implementations, "run_" + name.replace("-", "_"))
    for symbol, expected in run_reference(
        context, STEP_COUNT, SimpleNamespace(**HYPERPARAMETERS[name])
    ).items():
        np.testing.assert_allclose(actual[symbol], expected, rtol=0, atol=1e-12, err_msg=symbol)
    assert bool(context.projection_count) == (bound < math.inf)
    costs = (summary["gradients"], summary["bytes_sent"], summary["exchanges"])
    assert costs == (context.gradient_count, context.bytes_sent, EXCHANGE_COUNTS[name])


def draw_shared_random(step):
    return derive_seed(SEED, step) / 2**63


def test_shared_random_number_is_uniform_and_triggers_restarts():
    assert 0 < sum(draw_shared_random(step) < 0.3 for step in range(STEP_COUNT)) < STEP_COUNT
    assert np.mean([draw_shared_random(step) < 0.3 for step in range(4000)]) == pytest.approx(
        0.3, abs=0.03
    )
