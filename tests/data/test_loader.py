import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from hmstunet.data import cache
from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize
from hmstunet.data.loader import CropLoader, Normalize
from hmstunet.errors import InputError


def dotted(path, size=(120, 90), shade=0):
    """A flat photo with a white pixel under each head, and two heads outside."""
    pixels = np.full((size[1], size[0], 3), (shade, 1, 2), np.uint8)
    cells = np.random.default_rng(shade).choice(size[0] * size[1], 40, replace=False)
    ys, xs = np.divmod(cells, size[0])
    pixels[ys, xs] = 255
    Image.fromarray(pixels).save(path)
    points = np.concatenate([np.stack([xs, ys], 1) + 0.5, [[-3, 5], [4000, 5]]])
    return Sample(path, size, points.astype(np.float32))


@pytest.fixture
def samples(tmp_path):
    return [dotted(tmp_path / f"{shade}.png", shade=shade) for shade in range(5)]


@pytest.fixture
def loader(samples, tmp_path):
    return CropLoader(cache_samples(samples, Resize(), 64, tmp_path / "cache"), 64, batch_size=4)


def test_points_are_on_the_heads_of_every_crop(loader):
    for step in range(10):
        images, points, offsets = loader.batch(step)
        for image, start, end in zip(images, offsets, offsets[1:], strict=False):
            white = (image == 255).all(-1).nonzero().flip(1) + 0.5
            assert sorted(white.tolist()) == sorted(points[start:end].tolist())
            assert image[..., 1:].flatten(0, 1).min(0).values.tolist() == [1, 2]


def test_crops_reach_every_corner_and_are_mirrored(tmp_path):
    x, y = np.meshgrid(np.arange(66), np.arange(65))
    Image.fromarray(np.stack([x, y, y], -1).astype(np.uint8)).save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", (66, 65), np.empty((0, 2), np.float32))
    images = CropLoader(cache_samples([sample], Resize(), 64, tmp_path), 64, 200).batch(0).images
    corners = {tuple(corner) for corner in images[:, 0, 0, :2].tolist()}
    assert corners == {(x, y) for x in (0, 1, 2, 63, 64, 65) for y in (0, 1)}


def test_an_epoch_shows_every_photo_in_a_new_order(loader):
    def shades(epoch):
        batches = [loader.batch(2 * epoch + index).images for index in range(2)]
        return torch.cat(batches)[..., 0].flatten(1).min(1).values.tolist()

    assert loader.steps_per_epoch == 2
    assert sorted(shades(0)[:5]) == sorted(shades(1)[:5]) == [0, 1, 2, 3, 4]
    assert shades(0) != shades(1)


def test_a_batch_is_the_same_however_it_is_split(loader):
    for step, parts in enumerate(loader.batches(range(3, 6), [range(2), range(2, 4)]), 3):
        whole = loader.batch(step)
        assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
        assert torch.equal(torch.cat([part.points for part in parts]), whole.points)


def test_normalisation_is_imagenets():
    image = Normalize(torch.device("cpu"))(torch.tensor([[[[255, 0, 51]]]], dtype=torch.uint8))
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]
    assert image[0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)


def test_a_small_photo_is_enlarged_and_outside_points_are_dropped(tmp_path):
    sample = dotted(tmp_path / "a.png", (60, 32))
    [cached] = cache_samples([sample], Resize(), 64, tmp_path / "cache")
    assert cached.pixels().shape == (64, 120, 3)
    np.testing.assert_array_equal(cached.points, 2 * sample.points[:40])


def test_only_changed_or_damaged_entries_are_decoded_again(samples, tmp_path, monkeypatch):
    first = cache_samples(samples, Resize(), 64, tmp_path / "cache")
    dotted(samples[0].path, shade=77)
    first[1].file.write_bytes(b"cut short")
    first[2].file.rename(first[2].file.with_name(f".{first[2].file.name}.partial"))
    del first  # While a run uses the cache, nothing is removed from it.

    decoded, open_image = [], cache.open_image
    monkeypatch.setattr(cache, "open_image", lambda path: decoded.append(path) or open_image(path))
    second = cache_samples(samples, Resize(), 64, tmp_path / "cache")
    assert sorted(decoded) == [sample.path for sample in samples[:3]]
    assert [entry.pixels()[..., 0].min() for entry in second] == [77, 1, 2, 3, 4]
    left = {file for file in second[0].file.parent.iterdir() if file.suffix != ".claim"}
    left.discard(second[0].file.with_name(".lock"))
    assert left == {entry.file for entry in second}


def test_free_space_is_checked_first(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="--cache-dir"):
        cache_samples(samples, Resize(), 64, tmp_path / "cache")
    assert not list((tmp_path / "cache").glob("*/[!.]*"))
