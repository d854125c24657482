"""Recognises a photo that was saved twice, even at another size or quality."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hmstunet.data.dataset import Sample
from hmstunet.data.images import open_image
from hmstunet.threads import prefetch

_THUMBNAIL = (32, 32)
SIGNATURE_LENGTH = _THUMBNAIL[0] * _THUMBNAIL[1]
# ShanghaiTech A's six copies, some rescaled or recompressed, correlate by 0.988 or more. No other
# pair across its splits, or within part B with its fixed cameras, passes 0.87.
SAME_PHOTO = 0.98


def signature(image: Image.Image) -> NDArray[np.float32]:
    """A unit vector whose product with another photo's is the correlation of their thumbnails."""
    thumbnail = image.resize(_THUMBNAIL, Image.Resampling.BOX).convert("L")
    values = np.asarray(thumbnail, np.float32).ravel()
    values = values - values.mean()
    return np.asarray(values / max(float(np.linalg.norm(values)), 1e-6), np.float32)


def without_copies(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    """The samples that look like none of the others."""
    jobs = prefetch(
        lambda sample: signature(open_image(sample.path)),
        [*samples, *others],
        workers=min(os.cpu_count() or 1, 4),
    )
    ours, theirs = np.split(np.array([job.result() for job in jobs]), [len(samples)])
    copied = (ours @ theirs.T >= SAME_PHOTO).any(axis=1)
    return [sample for sample, copy in zip(samples, copied, strict=True) if not copy]
