"""What the attention launchers are given: the window, and tensors laid out as rows of pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..checks import dense


class Window(NamedTuple):
    kernel_size: int
    dilations: Sequence[int]
    scale: float
    masked: bool
    plan: str


class Rows(NamedTuple):
    """A [B, H, W, heads, d] tensor whose pixels are dense rows, `pitch` elements apart."""

    tensor: Tensor
    pitch: int


def as_rows(x: Tensor) -> Rows:
    """View `x` as rows if it is contiguous or a part of a packed tensor; copy it otherwise.

    The GPU kernels are compiled per pitch, so only the few that packing gives are let through.
    """
    _, height, width, heads, d = x.shape
    channels = heads * d
    strides = x.stride()
    for pitch in (3 * channels, 2 * channels):
        if strides == (height * width * pitch, width * pitch, pitch, d, 1):
            if x.data_ptr() % 16 == 0:
                return Rows(x, pitch)
            break
    return Rows(dense(x), channels)
