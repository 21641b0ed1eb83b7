"""Image datasets, which are stored as uint8 and converted per batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from torch import Tensor

from flower_dsgdam.data.dataset import Batch, EncodedDataset
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.data.preprocessing.scaling import FloatArray, Moments, Standardizer
from flower_dsgdam.data.records import (
    DataFormat,
    FeatureSchema,
    IndexArray,
    RawDataset,
    SchemaSummary,
    Subset,
    require_equal,
)
from flower_dsgdam.errors import InputError
from flower_dsgdam.schema import stored_as

SHIFT_DIVISOR = 16
"""The maximum shift is an image's shorter side divided by this: two pixels of 32."""
CHUNK_BYTES = 2**22


class ImageSummary(SchemaSummary):
    image_shape: Annotated[list[int], stored_as("shape")]


@dataclass(eq=False)
class ImageRecords(RawDataset):
    """Images as uint8, N × channels × height × width."""

    data_format = DataFormat.IMAGES
    source_name: str
    labels: Labels | None
    pixels: Tensor
    skipped_files: Sequence[Path] = ()
    """The files in the directory that have no image extension."""

    def __len__(self) -> int:
        return len(self.pixels)

    def get_warnings(self, summary: ImageSummary) -> list[str]:
        if not self.skipped_files:
            return []
        count, example = len(self.skipped_files), self.skipped_files[0]
        return [f"Skipped {count:,} files without an image extension, such as {example}."]

    def summarize_schema(self, rows: IndexArray) -> ImageSummary:
        return ImageSummary(image_shape=list(self.pixels.shape[1:]))


class ImageDataset(EncodedDataset):
    """Returns standardized images, randomly flipped and shifted if there are seeds."""

    def __init__(self, pixels: Tensor, targets: Tensor, mean: Tensor, factor: Tensor) -> None:
        self.pixels = pixels
        self.targets = targets
        self._mean = mean.view(-1, 1, 1)
        self._factor = factor.view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.pixels)

    def get_batch(self, indices: Tensor, augmentation_seeds: Tensor | None = None) -> Batch:
        images = self.pixels.index_select(0, indices.reshape(-1))
        if augmentation_seeds is not None:
            images = _augment_images(images, augmentation_seeds.reshape(-1, 1))
        standardized = images.to(self._mean.dtype).sub_(self._mean).mul_(self._factor)
        return standardized.view(indices.shape + images.shape[1:]), self.targets[indices]


def _augment_images(images: Tensor, seeds: Tensor) -> Tensor:
    """Flip and shift in one gather. A shift replicates the border pixels."""
    _, channel_count, height, width = images.shape
    max_shift = round(min(height, width) / SHIFT_DIVISOR)
    row_shift, column_shift = (
        (seeds >> bit & 0xFFFFF) % (2 * max_shift + 1) - max_shift for bit in (1, 21)
    )
    rows = (torch.arange(height, device=images.device) + row_shift).clamp_(0, height - 1)
    columns = (torch.arange(width, device=images.device) + column_shift).clamp_(0, width - 1)
    columns = torch.where(seeds & 1 == 1, width - 1 - columns, columns)
    source_indices = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    return (
        images.flatten(2)
        .gather(2, source_indices[:, None].expand(-1, channel_count, -1))
        .view_as(images)
    )


class ImageSchema(FeatureSchema):
    """The common shape of all images. Each channel is standardized under every preset."""

    summary_type = ImageSummary

    image_shape: Annotated[tuple[int, int, int], stored_as("size")]

    @classmethod
    def merge(cls, summaries: Mapping[str, ImageSummary]) -> tuple[Self, list[str]]:
        shapes = {worker: summary.image_shape for worker, summary in summaries.items()}
        channels, height, width = require_equal(shapes, "image shape [channels, height, width]")
        return cls(image_shape=(channels, height, width)), []

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image_shape

    def compute_moments(
        self, subsets: Sequence[Subset[ImageRecords]], center: FloatArray | None
    ) -> Moments:
        channel_count = self.image_shape[0]
        counts = np.zeros((channel_count, 256))
        for records, rows in subsets:
            for chunk in torch.from_numpy(rows).split(self._chunk_size):
                for channel in range(channel_count):
                    intensities = records.pixels[:, channel].index_select(0, chunk).view(-1)
                    counts[channel] += torch.bincount(intensities, minlength=256).numpy()
        deviations = np.arange(256.0) - (0 if center is None else center[:, None])
        return Moments(counts.sum(1), (counts * deviations).sum(1), (counts * deviations**2).sum(1))

    def encode(
        self,
        subsets: Sequence[Subset[ImageRecords]],
        targets: Tensor,
        scaling: Standardizer,
        dtype: torch.dtype,
    ) -> EncodedDataset:
        pixels = torch.empty(
            len(targets), *self.image_shape, dtype=torch.uint8, device=targets.device
        )
        row_offset = 0
        for records, rows in subsets:
            source_pixels = self._match_channels(records)
            for chunk in torch.from_numpy(rows).split(self._chunk_size):
                pixels[row_offset : row_offset + len(chunk)] = source_pixels.index_select(0, chunk)
                row_offset += len(chunk)
        mean, factor = (
            torch.tensor(values, dtype=dtype, device=targets.device)
            for values in (scaling.mean, scaling.factor)
        )
        return ImageDataset(pixels, targets, mean, factor)

    def _match_channels(self, records: ImageRecords) -> Tensor:
        pixels = records.pixels
        # Image files are read as RGB, even grayscale ones.
        if self.image_shape[0] == 1 and pixels.shape[1] > 1 and (pixels == pixels[:, :1]).all():
            pixels = pixels[:, :1]
        if (shape := tuple(pixels.shape[1:])) != self.image_shape:
            raise InputError(
                f"The images of {records.source_name} have (channels, height, width) {shape}, "
                f"but the training images have {self.image_shape}; convert them to match."
            )
        return pixels

    @property
    def _chunk_size(self) -> int:
        return max(1, CHUNK_BYTES // int(np.prod(self.image_shape)))
