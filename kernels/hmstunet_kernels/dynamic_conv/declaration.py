"""Dynamic convolution's kernels, limits and sample inputs.

They mix each sample's weights. The convolution that follows is `pointwise`, or the library's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import INT32_MAX
from ..declaration import Images, Inputs, Kernels, Op

MAX_KERNELS = 8


class Shape(NamedTuple):
    batch: int
    kernels: int
    out_channels: int
    in_channels: int
    kernel_size: int


def _limit(shape: Shape) -> str | None:
    if shape.kernels > MAX_KERNELS:
        return f"it takes up to {MAX_KERNELS} kernels, got {shape.kernels}"
    if shape.out_channels * shape.in_channels * shape.kernel_size**2 > INT32_MAX // 2:
        return "it takes kernels of under 2**30 elements each"
    return None


def _call(_: Shape, *inputs: Any, **options: Any) -> Tensor:
    from .op import aggregate_kernels

    return aggregate_kernels(*inputs, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    batch, kernels, out_channels, in_channels, size = shape
    return [
        torch.randn(kernels, out_channels, in_channels, size, size),
        torch.randn(batch, kernels).softmax(1),
        torch.rand(batch, size, size).to(dtype) if size > 1 else None,
        torch.rand(batch, in_channels).to(dtype),
        torch.rand(batch, out_channels).to(dtype),
    ]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(images.batch, 4, width, width, kernel_size=1) for width in (192, 384, 768)]


DYNAMIC_CONV = Op(
    name="dynamic_conv",
    kernels={"cuda": Kernels("CUDA", ("tiles",)), "cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(2, 4, 6, 8, kernel_size=3), Shape(9, 4, 20, 136, kernel_size=1)),
    in_model=_in_model,
)
