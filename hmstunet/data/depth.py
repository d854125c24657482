"""Pixels of more than 8 bits, brought to 8.

A file's depth says little: cameras put 10 or 12 bits into 16, and floats run to 1, 255 or 65,535.
So white is the smallest usual value that holds the brightest pixel.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_DEPTHS = (8, 10, 12, 14, 16)
_HIGHLIGHT = 16  # floats up to this have their white at 1; no 8-bit photo is as dark
_OVERSHOOT = 1.25  # of white, which sharpening and resampling leave in floats
_OTHER_END = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=0, neginf=0)
        peak, whites = float(values.max()), [2**bits - 1 for bits in _DEPTHS]
        white = (
            1 if peak <= _HIGHLIGHT else next((w for w in whites if peak <= _OVERSHOOT * w), peak)
        )
        return np.asarray((values * np.float32(255 / white)).round().clip(0, 255), np.uint8)
    needed = max(int(values.max()), 0).bit_length()
    bits = next((depth for depth in _DEPTHS if needed <= depth), needed)
    return np.asarray(values.clip(min=0) >> (bits - 8), np.uint8)


def with_low_bytes(
    image: Any, reopen: Callable[[], AbstractContextManager[Any]]
) -> Callable[[Image.Image], Image.Image]:
    """A function that brings `image`, once it is decoded and upright, to its own depth.

    Of 16-bit colour Pillow keeps the high bytes. Told that they lie the other way round, it gives
    the low ones. Call this before the image is decoded.
    """
    modes = [_raw_mode(tile) for tile in image.tile]
    if image.mode not in ("RGB", "RGBA") or not modes or not all(m[-4:-1] == ";16" for m in modes):
        return lambda high: high

    def deepen(high: Image.Image) -> Image.Image:
        pixels = np.array(high)
        if pixels[..., :3].max() >= 1 << (_DEPTHS[-2] - 8):
            return high
        with reopen() as again:
            again.tile = list(map(_other_end, again.tile))
            low = np.asarray(ImageOps.exif_transpose(again))[..., :3]
        pixels[..., :3] = eight_bits(pixels[..., :3].astype(np.uint16) << 8 | low)
        pixels[..., 3:] = 255 * (pixels[..., 3:] > 0)  # only wholly transparent pixels matter
        return Image.fromarray(pixels)

    return deepen


def _raw_mode(tile: Any) -> str:
    mode = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return mode if isinstance(mode, str) and mode.startswith("RGB") else ""


def _other_end(tile: Any) -> Any:
    mode = _raw_mode(tile)
    mode = mode[:-1] + _OTHER_END[mode[-1]]
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
