import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18

from flower_dsgdam import InputError, load_model, simulate
from flower_dsgdam.models.builtin import MODELS, build_model
from tests.support.cli import run_cli


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 5, 70)])
@pytest.mark.parametrize("name", MODELS)
def test_model_accepts_any_image_size(name, shape):
    assert build_model(name, shape, 7)(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("image_size", [(32, 32), (8, 8), (20, 40)])
def test_resnet18_matches_torchvision_outputs_and_gradients(image_size):
    model, reference = build_model("resnet18", (3, *image_size), 10), resnet18(num_classes=10)
    model.load_state_dict(reference.state_dict())
    images, results = torch.randn(4, 3, *image_size, dtype=torch.float64), []
    for module in (model, reference):
        outputs = module.double()(images)
        gradients = torch.autograd.grad(outputs.square().sum(), [*module.parameters()])
        results.append(torch.cat([tensor.flatten() for tensor in (outputs, *gradients)]))
    assert torch.allclose(*results, atol=1e-7)


@pytest.mark.parametrize(
    ("problem", "model"), [("fair", "cnn"), ("fair", "mlp"), ("auc", "cnn"), ("robust", "cnn")]
)
def test_predict_returns_class_directory_names(tmp_path, problem, model):
    rng = np.random.default_rng(0)

    def write_image(file, channel):
        pixels = rng.integers(120, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., channel] += 100
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)

    for index in range(20):
        write_image(tmp_path / "train" / "red" / f"{index}.png", 0)
        write_image(tmp_path / "train" / "blue" / f"{index}.png", 2)
    for index, channel in enumerate([0, 2, 2, 0]):
        write_image(tmp_path / "new" / f"{index}.png", channel)
    options = {"workers": 2, "steps": 30, "eval_every": 30, "batch_size": 8}
    options["positive"] = "red" if problem == "auc" else None
    simulate(problem=problem, model=model, data=tmp_path / "train", out=tmp_path / "run", **options)

    rows = csv.DictReader(
        io.StringIO(run_cli("predict", tmp_path / "run", tmp_path / "new").stdout)
    )
    assert [row["label"] for row in rows] == ["red", "blue", "blue", "red"]


def test_augment_off_preserves_left_right_signal(tmp_path):
    images, labels = np.zeros((40, 8, 8, 3), np.uint8), np.arange(40) % 2
    images[labels == 0, :, :4] = images[labels == 1, :, 4:] = 255
    np.savez(file := tmp_path / "sides.npz", images=images, labels=labels)
    options = {"problem": "robust", "model": "mlp", "data": file, "steps": 40, "eval_every": 40}
    assert simulate(**options, augment="off").summary["test_loss"] < 0.05
    assert simulate(**options).summary["test_loss"] > 0.5


@pytest.mark.timeout(1800)
def test_resnet18_trains_on_two_peers_and_loads_into_torchvision(cifar, tmp_path):
    steps, run_directory = 50, tmp_path / "run"
    with np.load(cifar["test"]) as archive:
        images, labels = archive["images"], archive["labels"]
    indices = np.random.default_rng(0).permutation(len(labels))[:500]
    np.savez(test := tmp_path / "test.npz", images=images[indices], labels=labels[indices])
    arguments = "--problem fair --model resnet18 --workers 2 --batch-size 32 --peer-timeout 300"
    files = ["--data", cifar["data"], "--test", test, "--out", run_directory]
    result = run_cli("launch", *arguments.split(), "--steps", steps, "--eval-every", steps, *files)
    assert result.exit_code == 0, result.stderr

    summary = json.loads((run_directory / "summary.json").read_text())
    assert summary["test_accuracy"] > 0.2
    assert round(summary["bytes_sent"] / steps / 2 / 1e6) == 134

    weights, model = load_file(run_directory / "model.safetensors"), resnet18(num_classes=10)
    model.load_state_dict(weights)
    counter = weights["bn1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, steps)
    saved = load_model(run_directory)
    with torch.no_grad():
        predictions = model.eval()(
            saved.encoding.read(test).get_batch(torch.arange(500))[0]
        ).argmax(1)
    # Rounding can change the prediction for rows near a decision boundary.
    accuracy = np.mean(predictions.numpy() == labels[indices])
    assert accuracy == pytest.approx(summary["test_accuracy"], abs=0.005)
    assert np.mean(np.array(saved.predict(test).labels, int) == predictions.numpy()) > 0.995


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("cnn", r"model 'cnn'.*\(6,\)"),
        ("resnet", "resnet18"),
        (nn.Linear(6, 5), r"model must return shape \(\d+, 3\).*got \(\d+, 5\)"),
        (nn.Linear(4, 3), r"does not fit the data, whose rows have shape \(6,\)"),
        (nn.LSTM(6, 3), "model must return.*tuple"),
    ],
)
def test_incompatible_model_is_rejected(blobs, model, message):
    with pytest.raises(InputError, match=message):
        simulate(problem="fair", data=blobs, model=model)


def test_loading_custom_model_requires_matching_module(blobs, tmp_path):
    simulate(problem="fair", model=nn.Linear(6, 3), data=blobs, steps=1, out=tmp_path)
    with pytest.raises(InputError, match=r"load_model\(run, module\)"):
        load_model(tmp_path)
    with pytest.raises(InputError, match="do not fit this module"):
        load_model(tmp_path, nn.Linear(6, 4))


def test_resnet18_initialization_matches_torchvision():
    def get_initial_weights(build):
        torch.manual_seed(0)
        return build().state_dict()

    actual = get_initial_weights(lambda: build_model("resnet18", (3, 32, 32), 10))
    expected = get_initial_weights(lambda: resnet18(num_classes=10))
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_inputs_without_feature_dimension_are_rejected(blobs):
    with pytest.raises(InputError, match=r"shape \[rows, 1\]"):
        simulate(data=(blobs[0][:, 0], blobs[1] == 0))
