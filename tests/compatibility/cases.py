"""The runs that release 0.1.0 wrote to `fixtures/`, and the options of each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import networkx as nx
from safetensors.torch import load_file
from torch import nn

from flower_dsgdam import AUC, Robust

# No multiple of an evaluation interval or of local_steps, so all state is in use at the stop.
STOP_STEP = 133
TOTAL_STEPS = 240
COMMON_OPTIONS = {"steps": TOTAL_STEPS, "eval_every": 60, "batch_size": 16}
DEVICE_NAMES = ("alpha", "beta")


@dataclass(frozen=True)
class Case:
    options: dict[str, Any]
    """Relative paths start at the fixtures' root."""
    prediction_input: str | None = None
    runtime: Literal["simulate", "launch", "fleet"] = "simulate"
    is_complete: bool = False
    """If true, the run ended at STOP_STEP and a resume raises `steps`. Otherwise it was stopped."""
    build_objects: Callable[[Path], dict[str, Any]] = field(default=lambda root: {})
    """Builds the options that are Python objects, which a resume must pass again."""
    build_module: Callable[[], nn.Module | None] = field(default=lambda: None)
    """Builds the module that `load_model` needs."""
    has_checkpoint: bool = True


def build_batch_norm_module():
    frozen_layer = nn.Linear(4, 5).requires_grad_(False)
    return nn.Sequential(frozen_layer, nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))


def build_batch_norm_objects(root):
    return {"problem": Robust(build_batch_norm_module(), radius=0.1)}


def build_tensor_objects(root):
    tensors = load_file(root / "inputs/tensors.safetensors")
    return {
        "problem": AUC(regularization=0.5),
        "data": (tensors["inputs"], tensors["labels"]),
        "topology": nx.path_graph(3),
    }


TABLE = {"data": "inputs/sites", "label": "outcome"}
LIBSVM = {"data": "inputs/dense.libsvm", "workers": 3}
IMAGES = {"data": "inputs/images.npz", "workers": 2, "problem": "fair"}
REGRESSION = {"data": "inputs/regression.csv", "label": "price", "workers": 3}
NEW_TABLE, NEW_LIBSVM = "inputs/new_table.csv", "inputs/new_dense.libsvm"
NEW_IMAGES, NEW_REGRESSION = "inputs/new_images.npz", "inputs/new_regression.csv"
FAULTS = [
    {"down": "worker-1", "at": 20, "until": 50},
    {"down": ["worker-0", "worker-1"], "at": 70, "until": 150},
    {"down": "worker-3", "at": 110, "until": 170},
]

CASES = {
    # The default method, whose state is a tracker with a proximal center.
    "table": Case(TABLE, NEW_TABLE),
    # A tracker with no proximal center, unscaled features, and no running average.
    "libsvm_dense": Case(LIBSVM | {"algorithm": "dsgda", "preset": "paper"}, NEW_LIBSVM),
    # The state is only the iterate.
    "libsvm_sparse": Case(
        {"data": "inputs/sparse.libsvm.bz2", "workers": 2, "algorithm": "local-sgda"},
        "inputs/new_sparse.libsvm",
    ),
    # The state has a snapshot.
    "images": Case(IMAGES | {"algorithm": "local-sgda-plus"}, NEW_IMAGES),
    # The state has a proximal center and no tracker.
    "single_worker": Case(LIBSVM | {"workers": 1, "algorithm": "smoothed-sagda"}, NEW_LIBSVM),
    # In float32, another CPU's rounding would change some quantized values by a whole level.
    "compression": Case(LIBSVM | {"compress": "int8", "precision": "float64"}, NEW_LIBSVM),
    # The label's mean and standard deviation are frozen parameters.
    "regression": Case(
        REGRESSION | {"problem": "robust", "radius": 0.1, "algorithm": "dgda-vr"}, NEW_REGRESSION
    ),
    "batch_norm": Case(
        REGRESSION | {"algorithm": "dm-hsgd", "precision": "float64"},
        NEW_REGRESSION,
        build_objects=build_batch_norm_objects,
        build_module=build_batch_norm_module,
    ),
    # At the stop, one worker has rejoined, and another worker and a link are down.
    "faults": Case(LIBSVM | {"workers": 5, "topology": "complete", "faults": FAULTS}, NEW_LIBSVM),
    "tensors": Case({"algorithm": "dream"}, build_objects=build_tensor_objects),
    "custom_method": Case(
        LIBSVM | {"algorithm": "inputs/user_code.py:Optimistic", "optimism": 0.5}, NEW_LIBSVM
    ),
    # It diverged, and halved its step size, before the stop.
    "rollback": Case(LIBSVM | {"algorithm": "inputs/user_code.py:Unstable"}, NEW_LIBSVM),
    # The dual variable is a module, and the problem supplies the data.
    "custom_problem": Case(
        {"problem": "inputs/user_code.py:Instrumental", "workers": 3, "algorithm": "dm-gda"},
        build_module=lambda: nn.Linear(1, 1),
    ),
    "init": Case(TABLE | {"init": "table", "seed": 1}, NEW_TABLE),
    "mlp": Case(
        LIBSVM | {"workers": 2, "model": "mlp", "algorithm": "local-sgda", "precision": "float64"},
        NEW_LIBSVM,
        is_complete=True,
    ),
    # Its checkpoint would be larger than all other fixtures together.
    "cnn": Case(IMAGES | {"model": "cnn"}, NEW_IMAGES, is_complete=True, has_checkpoint=False),
    "launched": Case(LIBSVM | {"workers": 2}, NEW_LIBSVM, runtime="launch", is_complete=True),
    # Each device has its own file.
    "fleet": Case(TABLE, NEW_TABLE, runtime="fleet"),
    # The devices partition one file, and origin.json has a digest of the method's source file.
    "fleet_custom_method": Case(
        {"data": "inputs/dense.libsvm", "algorithm": "inputs/user_code.py:Optimistic"},
        NEW_LIBSVM,
        runtime="fleet",
    ),
}


def select_cases(runtime):
    """The names of the cases that `runtime` can resume."""
    return [name for name, case in CASES.items() if case.runtime == runtime and case.has_checkpoint]
