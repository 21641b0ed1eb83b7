"""A trained model, with the encoding of its training data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flower_dsgdam.data import Encoding
from flower_dsgdam.errors import InputError
from flower_dsgdam.models.builtin import TargetScaler, build_model, deepcopy_module, forward_checked
from flower_dsgdam.problems.problem import MAX_MICROBATCH_ELEMENTS
from flower_dsgdam.schema import Schema, stored_as
from flower_dsgdam.storage.tensor_file import TensorFile

MODEL_FILE = "model.safetensors"
DUAL_FILE = "dual.safetensors"


class ModelMetadataSchema(Schema):
    builtin_model: str | None = stored_as("model")
    """None for a user's module."""
    encoding_json: str = stored_as("encoding")
    threshold: float | None = stored_as("threshold")


class WarmStart(NamedTuple):
    """The state that `init` loads from a previous run."""

    encoding: Encoding
    weights: dict[str, Tensor]
    dual: dict[str, Tensor]


def load_warm_start(run: Path) -> WarmStart:
    model_file, dual_path = _read_model_file(run), (run if run.is_dir() else run.parent) / DUAL_FILE
    dual = TensorFile.read(dual_path, "dual").tensors if dual_path.exists() else {}
    encoding = Encoding.from_json(_parse_metadata(model_file).encoding_json)
    return WarmStart(encoding, model_file.tensors, dual)


class Predictions(NamedTuple):
    """An entry for each row, in order."""

    labels: list[str] | list[float]
    """Class names as in the training data, or regression outputs."""
    scores: list[float] | None
    """Only for two classes. A higher score means that the positive class is more likely."""


@dataclass(frozen=True)
class SavedModel:
    module: nn.Module
    encoding: Encoding
    threshold: float | None
    """Rows with a higher score are positive. It maximizes F1 on the training rows."""

    def predict(self, file: str | Path) -> Predictions:
        """Apply the stored encoding and the model to a file, which needs no labels."""
        classes = self.encoding.classes
        output_size = _get_output_size(self.encoding, self.threshold)
        with torch.no_grad():
            batches = self._iter_input_batches(file)
            chunks = [forward_checked(self.module, inputs, output_size) for inputs in batches]
        outputs = torch.cat(chunks or [torch.zeros(0, output_size)])
        if classes is None:
            return Predictions(outputs[:, 0].tolist(), None)
        if self.threshold is not None:
            scores, class_indices = outputs[:, 0], (outputs[:, 0] > self.threshold).long()
        else:
            scores, class_indices = outputs[:, -1] - outputs[:, 0], outputs.argmax(1)
        labels = [classes[index] for index in class_indices.tolist()]
        return Predictions(labels, scores.tolist() if len(classes) == 2 else None)

    def _iter_input_batches(self, file: str | Path) -> Iterator[Tensor]:
        dataset = self.encoding.read(Path(file), dtype=next(self.module.parameters()).dtype)
        batch_size = max(1, MAX_MICROBATCH_ELEMENTS // math.prod(self.encoding.shape))
        for start in range(0, len(dataset), batch_size):
            yield dataset.get_batch(torch.arange(start, min(start + batch_size, len(dataset))))[0]


def load_model(run: str | Path, module: nn.Module | None = None) -> SavedModel:
    """Load a run's model. A custom model needs a `module` of its architecture, which is copied."""
    return restore_model(_read_model_file(Path(run)), module)


def restore_model(stored: TensorFile, module: nn.Module | None = None) -> SavedModel:
    metadata = _parse_metadata(stored)
    encoding, threshold = Encoding.from_json(metadata.encoding_json), metadata.threshold
    is_builtin = module is None
    if module is not None:
        tensors = stored.tensors.values()
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        module = deepcopy_module(module).to("cpu", dtype)
    elif metadata.builtin_model is None:
        raise InputError(
            "This run trained a custom model; load it in Python with load_model(run, module)."
        )
    else:
        output_size = _get_output_size(encoding, threshold)
        with torch.device("meta"):
            name = metadata.builtin_model
            module = build_model(name, encoding.shape, output_size, bias=threshold is None)
            module = module if encoding.classes else TargetScaler(module)
    try:
        # Assigning would untie the tied weights of a user's module.
        module.load_state_dict(stored.tensors, assign=is_builtin)
    except RuntimeError as error:
        raise InputError(
            "The saved weights do not fit this module; pass the architecture that was trained."
        ) from error
    return SavedModel(module.eval(), encoding, threshold)


def _get_output_size(encoding: Encoding, threshold: float | None) -> int:
    """One output for each class, or a single score or regression output."""
    return len(encoding.classes) if encoding.classes and threshold is None else 1


def _parse_metadata(model_file: TensorFile) -> ModelMetadataSchema:
    return ModelMetadataSchema.parse(model_file.metadata, MODEL_FILE)


def _read_model_file(run: Path) -> TensorFile:
    return TensorFile.read(run if run.is_file() else run / MODEL_FILE, "model")
