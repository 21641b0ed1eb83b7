"""ResNet-18 (He et al., 2016), with torchvision's layer names and initialization.

Importing torchvision would add 157 MB to a peer's memory, which would then exceed 2 GB.
"""

from collections import OrderedDict
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import linear

CHANNELS = (64, 64, 128, 256, 512)
"""The output channels of the stem, then of each stage."""


class TrimmedConv2d(nn.Conv2d):
    """If the output is one pixel, skips the kernel elements that overlap only padding.

    On 32 × 32 images this applies to the last stage of ResNet-18: 40% of the gradient time.
    """

    def forward(self, input: Tensor) -> Tensor:
        (kernel_size, _), (stride, _), padding = self.kernel_size, self.stride, int(self.padding[0])
        if max(input.shape[2:]) + 2 * padding - kernel_size >= stride:
            return super().forward(input)
        window = input[:, :, : kernel_size - padding, : kernel_size - padding]
        height, width = window.shape[2:]
        kernel = self.weight[:, :, padding : padding + height, padding : padding + width]
        return linear(window.flatten(1), kernel.flatten(1).contiguous(), self.bias)[
            :, :, None, None
        ]


class BasicBlock(nn.Module):
    """Two convolutions and a skip connection. Doubling the channels halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride, shortcut = out_channels // in_channels, []
        if stride > 1:
            shortcut = [
                _build_convolution(in_channels, out_channels, 1, stride),
                nn.BatchNorm2d(out_channels),
            ]
        self.conv1, self.bn1 = (
            _build_convolution(in_channels, out_channels, 3, stride),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = (
            _build_convolution(out_channels, out_channels, 3, 1),
            nn.BatchNorm2d(out_channels),
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, inputs: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu_()))
        return residual.add_(self.downsample(inputs)).relu_()


def build_resnet18(in_channels: int, output_size: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_build_convolution(3, CHANNELS[0], 7, 2),
        bn1=nn.BatchNorm2d(CHANNELS[0]),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, padding=1),
    )
    for stage, (previous_channels, channels) in enumerate(pairwise(CHANNELS), 1):
        layers[f"layer{stage}"] = nn.Sequential(
            BasicBlock(previous_channels, channels), BasicBlock(channels, channels)
        )
    layers.update(
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(CHANNELS[-1], output_size),
    )
    model = nn.Sequential(layers)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    if in_channels != 3:
        model.conv1 = _build_convolution(in_channels, CHANNELS[0], 7, 2)
    return model


def _build_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    return TrimmedConv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
