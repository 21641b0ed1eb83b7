import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from flower_dsgdam import AUC, load_model, simulate


def test_mlp_outperforms_linear_model_on_ijcnn1(real_data):
    options = {"data": real_data / "ijcnn1.bz2", "steps": 1000, "eval_every": 1000}
    linear, mlp = (
        simulate(model=model, **options).summary["test_auc"] for model in ("linear", "mlp")
    )
    assert linear > 0.92
    assert mlp > linear + 0.03


def test_custom_model_is_saved_without_auxiliary_variables_and_matches_reported_auc(
    blobs, tmp_path
):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1), nn.Flatten(0))
    data = (blobs[0], blobs[1] == 2)
    result = simulate(problem=AUC(model), data=data, test=data, steps=100, out=tmp_path)
    assert result.weights.keys() == model.state_dict().keys()
    with torch.no_grad():
        auc = roc_auc_score(data[1], load_model(tmp_path, model).module(data[0]))
    assert result.summary["test_auc"] == pytest.approx(auc, abs=1e-3)
    assert auc > 0.9
