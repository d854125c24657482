"""LayerNorm's kernels, limits and sample inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import map_limit
from ..declaration import Images, Inputs, Kernels, Op
from ..depthwise.declaration import MAX_CHANNELS


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int


def _limit(shape: Shape) -> str | None:
    if shape.channels > MAX_CHANNELS:
        return f"it takes up to {MAX_CHANNELS} channels, got {shape.channels}"
    return map_limit(shape.height, shape.width)


def _call(_: Shape, *inputs: Tensor, **options: Any) -> Tensor:
    from .op import layer_norm

    return layer_norm(*inputs, **options)


def _draw(shape: Shape, _: torch.dtype) -> Inputs:
    return [torch.randn(shape), torch.randn(shape.channels), torch.randn(shape.channels)]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(stride), channels=24 * stride) for stride in (4, 8, 16, 32)]


LAYER_NORM = Op(
    name="layer_norm",
    kernels={"cuda": Kernels("Triton", ("rows",)), "cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(2, 5, 7, channels=40),),
    in_model=_in_model,
)
