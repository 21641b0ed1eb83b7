"""These keys are attribute names, so renaming an attribute would remove an option of 0.1.0."""

import pytest

from flower_dsgdam.algorithms import METHODS
from flower_dsgdam.algorithms.configuration import get_hyperparameter_types
from flower_dsgdam.config.options import Fault, RunConfig, to_kebab_case
from flower_dsgdam.experiments.sweep import SweepConfig
from flower_dsgdam.flower.node.node_config import NodeConfig
from flower_dsgdam.problems import PROBLEMS

RELEASED_OPTIONS = {
    RunConfig: (
        "data test label positive ignore partition concentration problem model algorithm preset "
        "topology workers steps batch-size seed eval-every compress local-steps device precision "
        "out resume init checkpoint-every peer-timeout start-timeout faults"
    ),
    Fault: "down at until",
    NodeConfig: "name address listen data test device partition-id num-partitions",
    SweepConfig: "title seeds metric out panel curve",
}
RELEASED_HYPERPARAMETERS = {
    "smoothed2-dsgdam": "step-size eta beta-hat gamma rho-eta2 first-batch-size beta",
    "dsgda": "step-size",
    "dm-hsgd": "step-size storm-weight first-batch-size",
    "dm-gda": "step-size storm-weight first-batch-size eta",
    "dgda-vr": "step-size restart-every large-batch-size",
    "dream": "step-size restart-probability large-batch-size mix-rounds mix-momentum",
    "smoothed-sagda": "step-size gamma beta-hat",
    "local-sgda": "step-size decay",
    "local-sgda-plus": "step-size decay snapshot-every",
    "auc": "augment regularization",
    "fair": "augment uniformity",
    "robust": "augment radius",
    "quadratic": "dimension condition curvature skew noise",
}


@pytest.mark.parametrize("model_class", RELEASED_OPTIONS)
def test_released_options_keep_their_keys(model_class):
    keys = {field.alias for field in model_class.model_fields.values()}
    assert keys >= set(RELEASED_OPTIONS[model_class].split())


@pytest.mark.parametrize("name", RELEASED_HYPERPARAMETERS)
def test_released_hyperparameters_keep_their_keys(name):
    keys = set(map(to_kebab_case, get_hyperparameter_types((METHODS | PROBLEMS)[name])))
    assert keys >= set(RELEASED_HYPERPARAMETERS[name].split())
