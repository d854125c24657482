"""Dilated window attention's kernels, plans, limits and sample inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import map_limit
from ..declaration import Images, Inputs, Kernels, Op

MAX_KERNEL_SIZE = 7
MAX_HEAD_SIZE = 128


class Tiling(NamedTuple):
    """How the GPU kernels cover a map, for a 3 x 3 window. Larger windows take one row."""

    forward_rows: int
    """Pixels in a column. More of them share more taps, and take more registers."""
    backward_rows: int
    warps: int


# The default comes from the machine code: four rows would take the backward to 200 registers.
TILINGS = {
    "tall": Tiling(forward_rows=4, backward_rows=2, warps=4),
    "short": Tiling(forward_rows=2, backward_rows=1, warps=4),
    "wide": Tiling(forward_rows=2, backward_rows=2, warps=8),
}


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    heads: int
    head_size: int
    kernel_size: int = 3
    dilations: tuple[int, ...] = (1, 2, 3)
    masked: bool = False
    packed: bool = True


def _limit(shape: Shape) -> str | None:
    if shape.kernel_size > MAX_KERNEL_SIZE:
        return f"it takes kernel_size up to {MAX_KERNEL_SIZE}, got {shape.kernel_size}"
    if shape.head_size > MAX_HEAD_SIZE:
        return f"it takes heads of size up to {MAX_HEAD_SIZE}, got {shape.head_size}"
    return map_limit(shape.height, shape.width)


def _call(shape: Shape, *inputs: Tensor, **options: Any) -> Tensor:
    from .op import dilated_attention, dilated_attention_packed

    attend: Any = dilated_attention_packed if shape.packed else dilated_attention
    options |= {"kernel_size": shape.kernel_size, "dilations": shape.dilations}
    return attend(*inputs, border="mask" if shape.masked else "zeros", **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    qkv = torch.randn(shape.batch, shape.height, shape.width, 3, shape.heads, shape.head_size)
    return [x.to(dtype).contiguous() for x in ([qkv] if shape.packed else qkv.unbind(3))]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(stride), heads=12, head_size=2 * stride) for stride in (8, 16, 32)]


ATTENTION = Op(
    name="attention",
    kernels={"cuda": Kernels("Triton", tuple(TILINGS)), "cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(
        Shape(2, 5, 4, heads=2, head_size=8, dilations=(1,), masked=True),
        Shape(2, 3, 4, heads=2, head_size=8, dilations=(2,), packed=False),
    ),
    in_model=_in_model,
)
