"""The ConvNeXt block's kernels, plans, limits and sample inputs."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..declaration import Images, Inputs, Kernels, Op
from ..depthwise import declaration as depthwise

MAX_HIDDEN = 16384
ON_CHIP_CHANNELS = 192
"""The widest block whose MLP fits a multiprocessor's registers and shared memory."""


class Stages(NamedTuple):
    """A GPU plan is a choice for each of the pipeline's two halves."""

    convolution: Literal["cudnn", "strips", "banded"]
    mlp: Literal["cublas", "epilogues", "on_chip"]


GPU_PLANS = {
    "A": Stages("cudnn", "cublas"),
    "B": Stages("strips", "cublas"),
    "C": Stages("strips", "epilogues"),
    "D": Stages("strips", "on_chip"),
    "D_banded": Stages("banded", "on_chip"),
}


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    hidden: int
    kernel_size: int = 7
    layer_scale: bool = True


def _limit(shape: Shape) -> str | None:
    if shape.hidden > MAX_HIDDEN:
        return f"it takes up to {MAX_HIDDEN} hidden channels, got {shape.hidden}"
    return depthwise.limit(shape)


def _call(_: Shape, *inputs: Any, **options: Any) -> Tensor:
    from .op import convnext_block

    return convnext_block(*inputs, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    channels, hidden = shape.channels, shape.hidden
    # Under autocast the layer scale keeps the residual stream in fp32.
    return [
        *depthwise.draw(shape, torch.float32 if shape.layer_scale else dtype),
        torch.randn(hidden, channels) / channels**0.5,
        torch.randn(hidden),
        torch.randn(channels, hidden) / hidden**0.5,
        torch.randn(channels),
        torch.randn(channels) if shape.layer_scale else None,
    ]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(stride), 24 * stride, 96 * stride) for stride in (4, 8, 16, 32)]


CONVNEXT_BLOCK = Op(
    name="convnext_block",
    kernels={"cuda": Kernels("Triton", tuple(GPU_PLANS)), "cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(
        Shape(2, 5, 6, channels=24, hidden=80, kernel_size=3),
        Shape(1, 9, 17, channels=40, hidden=160, layer_scale=False),
    ),
    in_model=_in_model,
)
