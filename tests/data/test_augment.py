from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hmstunet.data.augment import Augmentation
from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize

SIDE = 64


@pytest.fixture
def sample(tmp_path):
    """Bright discs on a dark red ground, 20 px apart."""
    points = np.mgrid[10:130:20, 10:70:20].reshape(2, -1).T.astype(np.float32)
    image = Image.new("RGB", (130, 72), (60, 10, 10))
    for point in points - 0.5:
        ImageDraw.Draw(image).circle(point.tolist(), 3, fill="white")
    image.save(tmp_path / "a.png")
    photo = Sample(tmp_path / "a.png", image.size, points)
    return cache_samples([photo], Resize(), SIDE, tmp_path / "cache")[0]


def crops(sample, augmentation, count=200):
    for seed in range(count):
        pixels = np.empty((SIDE, SIDE, 3), np.uint8)
        yield pixels, augmentation.crop(sample, np.random.default_rng(seed), pixels)


def test_rescaled_points_stay_on_their_heads(sample):
    spacings = []
    for pixels, points in crops(sample, Augmentation(rescale=1.5)):
        x, y = points.astype(int).clip(0, SIDE - 1).T
        assert (pixels[y, x] > 200).all()
        spacings.append(np.diff(np.unique(points[:, 0])).min())
    # The photo is too low to be shrunk by the whole factor.
    assert (min(spacings), max(spacings)) == pytest.approx((20 * SIDE / 72, 30), rel=0.03)


def test_jitter_varies_the_colours_and_greys_some(sample):
    grounds = np.array(
        [np.median(p, axis=(0, 1)) for p, _ in crops(sample, Augmentation(jitter=0.3))]
    )
    assert 0.08 < np.mean(grounds[:, 0] == grounds[:, 1]) < 0.25
    assert np.ptp(grounds[:, 0]) > 40


def test_blank_crops_have_no_points(sample):
    blanks = [p for p, points in crops(sample, Augmentation(blank=0.25)) if not len(points)]
    assert 30 < len(blanks) < 70
    assert min(p.mean() for p in blanks) < 40 and max(p.mean() for p in blanks) > 215


def test_focus_finds_a_head_in_a_far_corner(sample):
    lone = replace(sample, points=np.array([[129.9, 0.1]], np.float32))
    found = {
        share: np.mean([len(points) for _, points in crops(lone, Augmentation(focus=share))])
        for share in (0, 0.7)
    }
    assert found[0] < 0.03 and 0.6 < found[0.7] < 0.8


def test_focused_points_stay_on_their_heads(sample):
    for pixels, points in crops(sample, Augmentation(rescale=1.5, focus=0.9)):
        x, y = points.astype(int).clip(0, SIDE - 1).T
        assert len(points) and (pixels[y, x] > 200).all()


def test_focus_crops_a_photo_of_nobody(sample):
    empty = replace(sample, points=np.empty((0, 2), np.float32))
    assert not any(len(points) for _, points in crops(empty, Augmentation(focus=0.9), 10))
