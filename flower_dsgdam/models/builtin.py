"""The built-in models, and functions that copy and call any model."""

import math
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

from flower_dsgdam.errors import InputError, format_suggestion
from flower_dsgdam.models.resnet import build_resnet18

MODELS = ("linear", "mlp", "cnn", "resnet18")
MLP_HIDDEN_SIZE = 64
CNN_CHANNELS = (16, 32, 64)
CNN_MAX_FEATURE_MAP_SIZE = 4

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Linear(nn.Linear):
    """A zero-initialized linear model that flattens its input, so it also accepts images."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class ChannelsLast(nn.Module):
    """Converts to the fastest memory format for CPU convolutions. Later layers preserve it."""

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


class TargetScaler(nn.Module):
    """Converts a regression model's standardized outputs to the units of the targets."""

    def __init__(self, model: nn.Module, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.model = model
        # Frozen parameters are broadcast once and saved. Their names are state_dict keys.
        self.mean, self.spread = (
            nn.Parameter(torch.tensor(value), requires_grad=False) for value in (mean, std)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.model(inputs), self.spread)


def build_model(
    name: str, input_shape: tuple[int, ...], output_size: int, *, bias: bool = True
) -> nn.Module:
    """A newly initialized model. `bias` applies only to the linear model."""
    if not input_shape:
        raise InputError(
            "The inputs must have a feature dimension, got shape [rows]; "
            "reshape them to shape [rows, 1]."
        )
    feature_count = math.prod(input_shape)
    match name:
        case "linear":
            return Linear(feature_count, output_size, bias=bias)
        case "mlp":
            hidden = nn.Linear(feature_count, MLP_HIDDEN_SIZE)
            head = nn.Linear(MLP_HIDDEN_SIZE, output_size)
            return nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), head)
        case "cnn" | "resnet18" if len(input_shape) != 3:
            raise InputError(
                f"model '{name}' requires images of shape (channels, height, width), got inputs "
                f"of shape {tuple(input_shape)}; use model 'linear' or 'mlp'."
            )
        case "cnn":
            return _build_cnn(input_shape, output_size)
        case "resnet18":
            return build_resnet18(input_shape[0], output_size)
    raise InputError(f"Unknown model '{name}'; {format_suggestion(name, MODELS)}")


def _build_cnn(input_shape: tuple[int, ...], output_size: int) -> nn.Module:
    channels, *map_shape = input_shape
    layers: list[nn.Module] = [ChannelsLast()]
    for out_channels in CNN_CHANNELS:
        layers += [nn.Conv2d(channels, out_channels, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
        channels, map_shape = out_channels, [math.ceil(size / 2) for size in map_shape]
        if channels == CNN_CHANNELS[-1] and max(map_shape) > CNN_MAX_FEATURE_MAP_SIZE:
            map_shape = [min(size, CNN_MAX_FEATURE_MAP_SIZE) for size in map_shape]
            layers.append(nn.AdaptiveAvgPool2d((map_shape[0], map_shape[1])))
        # Normalizing after the ReLU centers the next layer's inputs, which SGD needs.
        layers += [nn.ReLU(), nn.GroupNorm(4, channels)]
    head = nn.Linear(channels * math.prod(map_shape), output_size)
    return nn.Sequential(*layers, nn.Flatten(), head)


def deepcopy_module(module: ModuleT) -> ModuleT:
    """A deep copy that supports non-leaf tensor attributes, as from `weight_norm` and pruning."""
    memo = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return deepcopy(module, memo)


def forward_checked(model: nn.Module, inputs: Tensor, output_size: int) -> Tensor:
    """Call `model`, validate its outputs, and reshape them to `[rows, output_size]`."""
    outputs, expected_shape = model(inputs), (len(inputs), output_size)
    if not isinstance(outputs, Tensor):
        raise InputError(f"model must return one tensor, got {type(outputs).__name__}.")
    if outputs.squeeze().shape != tuple(size for size in expected_shape if size != 1):
        raise InputError(
            f"model must return shape {expected_shape} for this problem, "
            f"got {tuple(outputs.shape)}; change the output size of its last layer."
        )
    # Under autocast, the loss must still be computed in full precision.
    return outputs.reshape(expected_shape).to(torch.promote_types(outputs.dtype, torch.float32))
