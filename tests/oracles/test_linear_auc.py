"""The closed form of the linear AUC gradient, against autograd on `AUC.loss`."""

import numpy as np
import pytest
import torch
from sklearn.datasets import dump_svmlight_file
from torch.testing import assert_close

from flower_dsgdam import AUC, Pair
from flower_dsgdam.data import SparseDataset
from flower_dsgdam.data.preprocessing import matrices
from flower_dsgdam.oracles import linear_auc
from flower_dsgdam.runtime.simulator import build_simulation_trainer
from flower_dsgdam.training.run_spec import resolve_run_spec


class AutogradAUC(AUC):
    def loss(self, x, y, batch):
        return super().loss(x, y, batch)


def make_oracle(problem, data):
    options = {"data": data, "workers": 4, "partition": "dirichlet", "precision": "float64"}
    trainer = build_simulation_trainer(resolve_run_spec(options | {"problem": problem}))
    return trainer.setup().executor.oracle


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("max_elements", [1 << 23, 1 << 11], ids=["one batch", "microbatches"])
def test_closed_form_matches_autograd(tmp_path, monkeypatch, sparse, max_elements):
    monkeypatch.setattr(linear_auc, "MAX_MICROBATCH_ELEMENTS", max_elements)
    monkeypatch.setattr(matrices, "ALWAYS_DENSE_ELEMENTS", 0 if sparse else 1 << 25)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < 0.08)
    dump_svmlight_file(features, rng.random(300) < 0.2, str(tmp_path / "data"))
    closed_form_oracle, autograd_oracle = (
        make_oracle(problem, tmp_path / "data") for problem in (AUC(), AutogradAUC())
    )
    assert (closed_form_oracle.closed_form, autograd_oracle.closed_form) == (True, False)
    assert isinstance(closed_form_oracle.dataset, SparseDataset) == sparse

    new, old = torch.from_numpy(
        rng.normal(size=(2, *closed_form_oracle.allocate_parameters().shape))
    )
    for batch_size in (1, 30, "full"):
        for weight in (Pair(-0.9, -0.9), Pair(-0.9, -0.5)):
            terms = (Pair(1, 1), new), (weight, old)
            actual, expected = (
                oracle.add_fields(old.clone(), oracle.draw(5, batch_size), *terms)
                for oracle in (closed_form_oracle, autograd_oracle)
            )
            assert_close(actual, expected, rtol=1e-10, atol=1e-10)
