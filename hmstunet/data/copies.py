"""Recognises a photo that was saved twice, even at another size or quality."""

import os
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from hmstunet.data.dataset import Sample
from hmstunet.data.images import open_image
from hmstunet.threads import prefetch

type Thumbnails = NDArray[np.uint8]

SIDE = 64
# At half that side, ShanghaiTech A's six copies, some rescaled or recompressed, correlate by 0.988
# or more, and no other pair across its splits passes 0.87.
_SAME_SCENE = 0.98
# Two frames of a fixed camera pass that too, but differ in a few places by far more than elsewhere.
# Those six differ by 6.4 times the usual at most, and the nearest frames of Beijing-BRT by 15.6.
_MOST_CONTRAST = 12
_LEAST_DIFFERENCE = 10  # grey levels; a copy's noise is below it
_CANDIDATES = 4


def thumbnail(image: Image.Image) -> Thumbnails:
    """Smooth, so that it is the same whatever size the photo was saved at."""
    small = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(small.filter(ImageFilter.GaussianBlur(0.7)))


def find_copies(ours: Thumbnails, theirs: Thumbnails) -> Iterator[tuple[int, int]]:
    """For each of `ours` that is a copy of one of `theirs`, the two indices."""
    if not len(theirs):
        return
    vectors = np.concatenate([_vectors(theirs[i : i + 1024]) for i in range(0, len(theirs), 1024)])
    count = min(_CANDIDATES, len(theirs))
    for block in batched(range(len(ours)), 256):
        for index, likeness in zip(block, _vectors(ours[list(block)]) @ vectors.T, strict=True):
            if likeness.max() < _SAME_SCENE:
                continue
            nearest = np.argpartition(likeness, -count)[-count:]
            for other in nearest[likeness[nearest] >= _SAME_SCENE].tolist():
                if not _something_moved(ours[index], theirs[other]):
                    yield index, other
                    break


def _vectors(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Unit vectors, whose products are correlations."""
    values = thumbnails.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).mean((2, 4), dtype=np.float32)
    values = values.reshape(len(values), -1) - values.mean((1, 2))[:, None]
    return np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6), np.float32)


def _something_moved(first: Thumbnails, second: Thumbnails) -> bool:
    a, b = first - first.mean(), second - second.mean()
    difference = np.abs(a - b * (a.std() / max(float(b.std()), 1e-6)))
    usual = float(np.quantile(difference, 0.75))
    return bool(difference.max() > max(_MOST_CONTRAST * usual, _LEAST_DIFFERENCE))


def without_copies(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    """The samples that are no copy of any of the others."""
    jobs = prefetch(
        lambda sample: thumbnail(open_image(sample.path)),
        [*samples, *others],
        workers=min(os.cpu_count() or 1, 4),
    )
    ours, theirs = np.split(np.array([job.result() for job in jobs]), [len(samples)])
    copied = {index for index, _ in find_copies(ours, theirs)}
    return [sample for index, sample in enumerate(samples) if index not in copied]
