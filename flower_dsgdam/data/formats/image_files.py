"""Reading images from .npz archives, image files and directories."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from flower_dsgdam.data.formats.images import ImageRecords
from flower_dsgdam.data.preprocessing.labels import Labels
from flower_dsgdam.errors import InputError, format_quoted_list

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"}
)
"""Includes formats that Pillow may not support, so that they raise an error and are not skipped."""
MAX_PIXEL_BYTES = 2**33
CHANNEL_COUNTS = (1, 3, 4)


def make_image_records(
    images: NDArray[Any], labels: Labels | None, source_name: str
) -> ImageRecords:
    """From uint8 images with no channel axis, or in NHWC or NCHW layout."""
    if images.dtype != np.uint8 or images.ndim not in (3, 4) or 0 in images.shape[1:]:
        raise InputError(
            f"The images of {source_name} are {images.dtype} of shape {images.shape}; "
            "save them as uint8 from 0 to 255, N × height × width (× channels)."
        )
    pixels = torch.from_numpy(images)
    if images.ndim == 3:
        pixels = pixels[:, None]
    elif images.shape[3] in CHANNEL_COUNTS or images.shape[3] < images.shape[1]:
        pixels = pixels.permute(0, 3, 1, 2)
    return ImageRecords(source_name, labels, pixels)


def read_npz(path: Path, labeled: bool) -> ImageRecords:
    """Read the arrays `images` and `labels`."""
    required_names = ["images", "labels"] if labeled else ["images"]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = archive.files
            arrays = [archive[name] for name in required_names if name in names]
    except (BadZipFile, ValueError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not an archive of plain arrays ({error}); write it with numpy.savez."
        ) from error
    if len(arrays) < len(required_names):
        raise InputError(
            f"{path} contains the arrays {format_quoted_list(names)}; "
            f"it requires {format_quoted_list(required_names)}."
        )
    records = make_image_records(arrays[0], None, str(path))
    if labeled:
        labels = arrays[1].reshape(-1)
        has_string_labels = labels.dtype.kind in "US"
        if len(labels) != len(records) or not (has_string_labels or np.isfinite(labels).all()):
            raise InputError(
                f"{path} has {len(records):,} images and labels of shape {arrays[1].shape}; "
                "provide one string or finite number per image."
            )
        if has_string_labels:
            strings, codes = np.unique(labels.astype(str), return_inverse=True)
            records.labels = Labels.from_strings(strings.tolist(), codes)
        else:
            records.labels = Labels.from_numbers(labels)
    return records


def _iter_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield non-hidden files, sorted. `rglob` would skip symlinked and unreadable directories."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if not path.name.startswith("."):
            yield from _iter_files(path, (*ancestors, resolved)) if path.is_dir() else [path]


def read_image_directory(directory: Path, labeled: bool) -> ImageRecords:
    """Read a directory's images. If `labeled`, each is in a subdirectory named for its class."""
    files = list(_iter_files(directory))
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not paths:
        raise InputError(
            f"{directory} contains no images; specify a file, a directory with one file per "
            "worker, or a directory with one subdirectory of images per class."
        )
    labels = None
    if labeled:
        # Deeper levels may be data sources or splits, which must not be read as classes.
        if misplaced_paths := [path for path in paths if path.parent.parent != directory]:
            raise InputError(
                f"{misplaced_paths[0]} is not directly in a class directory; "
                f"arrange the images as {directory / 'CLASS' / 'IMAGE'}."
            )
        classes = [path.parent.name for path in paths]
        labels = Labels.from_strings(classes, np.arange(len(paths)))
    records = read_images(paths, labels, str(directory))
    records.skipped_files = [path for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    return records


def read_images(paths: Sequence[Path], labels: Labels | None, source_name: str) -> ImageRecords:
    """Read images of equal size, as RGB so that workers with only grayscale images match."""
    first_image = _read_image(paths[0])
    if len(paths) * first_image.nbytes > MAX_PIXEL_BYTES:
        raise InputError(
            f"The images of {source_name} exceed the limit of {MAX_PIXEL_BYTES >> 30} GiB; "
            "downscale them, or pass a torch Dataset from Python."
        )
    images = np.empty((len(paths), *first_image.shape), np.uint8)
    for row, path in enumerate(paths):
        image = _read_image(path)
        if image.shape != first_image.shape:
            raise InputError(
                f"{path} is {image.shape[1]}×{image.shape[0]} pixels, but {paths[0]} is "
                f"{first_image.shape[1]}×{first_image.shape[0]}; resize the images to one size, "
                "or pass a torch Dataset that does so from Python."
            )
        images[row] = image
    return make_image_records(images, labels, source_name)


def _read_image(path: Path) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            oriented = ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}); replace or remove it."
        ) from error
    if oriented.mode.startswith(("I", "F")):
        # Converting would clip every level above 255 to white.
        raise InputError(f"{path} has more than 8 bits per channel; convert it to 8 bits.")
    if oriented.has_transparency_data:
        # Dropping the alpha channel would turn a black drawing into a black square.
        background = Image.new("RGBA", oriented.size, "white")
        oriented = Image.alpha_composite(background, oriented.convert("RGBA"))
    return np.asarray(oriented.convert("RGB"))
