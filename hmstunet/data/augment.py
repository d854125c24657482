"""One random training crop of a photo."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from hmstunet.data.cache import CachedSample
from hmstunet.data.images import Pixels
from hmstunet.data.marks import Points
from hmstunet.data.synthetic import draw_backdrop

_GREY_SHARE = 0.15


@dataclass(frozen=True)
class Augmentation:
    """What is done besides cropping and mirroring. The default is the paper's: nothing."""

    rescale: float = 1.0  # scale by up to this factor, or down to its inverse
    jitter: float = 0.0  # change brightness, contrast and colour by up to this share; some go grey
    blank: float = 0.0  # the share of crops that are a drawn backdrop with nobody in it
    focus: float = 0.0  # the share of crops that are placed over a head, and not just anywhere

    def crop(self, sample: CachedSample, rng: np.random.Generator, out: Pixels) -> Points:
        """Fill `out` with a crop, mirrored half of the time, and return the points on it."""
        side = len(out)
        if self.blank and rng.random() < self.blank:
            out[:] = draw_backdrop(rng, (side, side))
            return np.empty((0, 2), np.float32)
        scale = self.rescale ** rng.uniform(-1, 1) if self.rescale > 1 else 1
        cut = min(round(side / scale), *sample.size)
        left, top, mirror = rng.integers([sample.size[0] - cut + 1, sample.size[1] - cut + 1, 2])
        if self.focus and len(sample.points) and rng.random() < self.focus:
            # Uniform crops rarely reach a photo's top edge, where the far, dense crowd is.
            corner = rng.choice(sample.points).astype(int) - rng.integers(cut, size=2)
            left, top = corner.clip(0, np.subtract(sample.size, cut))
        window = sample.pixels()[top : top + cut, left : left + cut]
        points = sample.points - np.array([left, top], np.float32)
        points = points[((points >= 0) & (points < cut)).all(axis=1)] * np.float32(side / cut)
        if cut != side or self.jitter:
            image = Image.fromarray(window).resize((side, side), Image.Resampling.BICUBIC)
            window = np.asarray(self._recolour(image, rng) if self.jitter else image)
        if mirror:
            for channel in range(3):  # several times faster than moving three bytes at a time
                out[:, :, channel] = window[:, ::-1, channel]
            points[:, 0] = side - points[:, 0]
        else:
            out[:] = window
        return points

    def _recolour(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        brightness, contrast, saturation = 1 + self.jitter * rng.uniform(-1, 1, 3)
        levels = ((np.arange(256) - 128) * contrast + 128) * brightness
        image = image.point(levels.round().clip(0, 255).astype(int).tolist() * 3)
        return ImageEnhance.Color(image).enhance(saturation * (rng.random() >= _GREY_SHARE))
