"""The linear layer's kernel, limits and sample inputs. On a GPU it is cuBLAS's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..declaration import Images, Inputs, Kernels, Op

MAX_CHANNELS = 2**16


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    in_channels: int
    out_channels: int
    per_sample: bool = False


def _limit(shape: Shape) -> str | None:
    inputs, outputs = shape.in_channels, shape.out_channels
    if not (0 < inputs <= MAX_CHANNELS and 0 < outputs <= MAX_CHANNELS):
        return f"it takes 1 to {MAX_CHANNELS} channels, got {inputs} and {outputs}"
    return None


def _call(_: Shape, *inputs: Tensor, **options: Any) -> Tensor:
    from .op import pointwise

    return pointwise(*inputs, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    batch, height, width, inputs, outputs, per_sample = shape
    weight = (
        torch.randn((batch, outputs, inputs) if per_sample else (outputs, inputs)) / inputs**0.5
    )
    return [torch.randn(batch, height, width, inputs).to(dtype), weight, torch.randn(outputs)]


def _in_model(images: Images) -> list[Shape]:
    """MSViT's layer to q, k and v."""
    return [Shape(*images.at(stride), 24 * stride, 72 * stride) for stride in (8, 16, 32)]


POINTWISE = Op(
    name="pointwise",
    kernels={"cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(2, 5, 7, 24, 70), Shape(3, 4, 6, 19, 40, per_sample=True)),
    in_model=_in_model,
)
