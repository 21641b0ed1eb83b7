import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from flower_dsgdam.data import infer_worker_count
from flower_dsgdam.data.formats.readers import read_path
from flower_dsgdam.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 16, 24, 3), np.uint8)
LABELS = np.arange(20) // 10


@pytest.fixture
def write_archive(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


@pytest.fixture
def image_directory(tmp_path):
    for row, image in enumerate(IMAGES):
        class_directory = tmp_path / "images" / ["cat", "dog"][LABELS[row]]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{row:02}.png")
    return tmp_path / "images"


@pytest.mark.parametrize("images", [IMAGES, IMAGES.transpose(0, 3, 1, 2)])
def test_images_are_stored_as_uint8_and_batches_are_standardized(
    write_archive, prepare_data, images
):
    path = write_archive(images=images, labels=LABELS)
    prepared = prepare_data(path, test=path, workers=2)
    expected = (IMAGES - IMAGES.mean((0, 1, 2))) / IMAGES.std((0, 1, 2))
    assert prepared.shards.train.pixels.dtype == torch.uint8
    assert_close(prepared.get_test_batch()[0].numpy(), expected.transpose(0, 3, 1, 2))


def test_class_directories_match_archive(write_archive, image_directory, prepare_data):
    prepared = prepare_data(image_directory, workers=3, target="class")
    from_archive = prepare_data(
        write_archive(images=IMAGES, labels=LABELS), workers=3, target="class"
    )
    assert infer_worker_count(image_directory) is None
    assert prepared.encoding.classes == ("cat", "dog")
    assert_close(prepared.get_train_batch(), from_archive.get_train_batch())


def test_image_directory_follows_symlinks_and_warns_about_skipped_files(
    image_directory, prepare_data, tmp_path
):
    (image_directory / "dog").rename(tmp_path / "link-target")
    (image_directory / "dog").symlink_to(tmp_path / "link-target")
    (image_directory / "dog" / "loop").symlink_to(image_directory)
    (image_directory / "cat" / "00.png").rename(image_directory / "cat" / "00.jfif")
    (image_directory / "cat" / "01.png").rename(image_directory / "cat" / "01")
    records = read_path(image_directory)
    assert np.bincount(records.labels.codes).tolist() == [9, 10]
    assert str(image_directory / "cat" / "01") in records.get_warnings(None)[0]


def test_transparent_image_is_composited_on_white(tmp_path):
    drawing = np.zeros((4, 4, 4), np.uint8)
    drawing[0, :, 3] = 255
    Image.fromarray(drawing).save(tmp_path / "drawing.png")
    pixels = read_path(tmp_path / "drawing.png", selected_columns=()).pixels
    assert pixels[0, :, :, 0].tolist() == [[0, 255, 255, 255]] * 3


def test_augmentation_depends_only_on_seeds(write_archive, prepare_data):
    dataset = prepare_data(write_archive(images=IMAGES, labels=LABELS)).shards.train
    indices = torch.zeros(2, 150, dtype=torch.int64)
    seeds = torch.randint(2**62, indices.shape, generator=torch.Generator().manual_seed(0))
    augmented, _ = dataset.get_batch(indices, seeds)
    assert torch.equal(dataset.get_batch(indices[1], seeds[1])[0], augmented[1])

    padded = torch.nn.functional.pad(
        dataset.get_batch(torch.tensor(0))[0], (1, 1, 1, 1), "replicate"
    )
    expected = [
        image[:, top : top + 16, left : left + 24]
        for image in (padded, padded.flip(-1))
        for top in range(3)
        for left in range(3)
    ]
    assert torch.equal(augmented.flatten(0, 1).unique(dim=0), torch.stack(expected).unique(dim=0))


def test_encoding_reads_unlabeled_images(write_archive, image_directory, prepare_data):
    prepared = prepare_data(image_directory, test=image_directory)
    expected = prepared.get_test_batch()[0][10:].float()
    for path in (
        image_directory / "dog",
        write_archive(images=IMAGES[10:]),
        image_directory / "dog" / "10.png",
    ):
        dataset = prepared.encoding.read(path)
        assert_close(dataset.get_batch(torch.arange(len(dataset)))[0], expected[: len(dataset)])
    with pytest.raises(InputError, match=r"\(3, 8, 24\), but the training images"):
        prepared.encoding.read(write_archive(images=IMAGES[:, :8]))


def test_grayscale_image_file_matches_single_channel_schema(write_archive, prepare_data, tmp_path):
    path = write_archive(images=IMAGES[..., 0], labels=LABELS)
    prepared = prepare_data(path, test=path)
    Image.fromarray(IMAGES[0, ..., 0]).save(tmp_path / "new.png")
    dataset = prepared.encoding.read(tmp_path / "new.png", dtype=torch.float64)
    assert_close(dataset.get_batch(torch.tensor(0))[0], prepared.get_test_batch()[0][0])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS}, "requires 'images', 'labels'"),
        ({"images": IMAGES / 255, "labels": LABELS}, "save them as uint8"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "20 images and labels of shape"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_invalid_archive_is_rejected(write_archive, prepare_data, arrays, message):
    with pytest.raises(InputError, match=message):
        prepare_data(write_archive(**arrays))


def test_invalid_image_error_names_file(image_directory, prepare_data):
    invalid_path = image_directory / "dog" / "invalid.png"
    Image.fromarray(IMAGES[0, :8]).save(invalid_path)
    with pytest.raises(InputError, match=r"invalid\.png is 24×8 pixels"):
        prepare_data(image_directory)
    for text in ("not an image", "P6 corrupt header"):
        invalid_path.write_text(text)
        with pytest.raises(InputError, match=r"Cannot read the image .*invalid\.png"):
            prepare_data(image_directory)
    with pytest.raises(InputError, match="not directly in a class directory"):
        prepare_data(image_directory.parent)
