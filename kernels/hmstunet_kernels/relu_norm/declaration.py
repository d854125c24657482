"""ReLU and BatchNorm's kernel, limits and sample inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import INT32_MAX
from ..declaration import Images, Inputs, Kernels, Op


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int


def _limit(shape: Shape) -> str | None:
    if not 2 <= shape.batch * shape.height * shape.width <= INT32_MAX // 2:
        return "it takes from 2 to 2**30 pixels in a batch"
    return None


def _call(_: Shape, *inputs: Any, **options: Any) -> Tensor:
    from .op import relu_batch_norm

    return relu_batch_norm(*inputs, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    return [torch.randn(shape).to(dtype), torch.randn(shape.channels), torch.randn(shape.channels)]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(stride), channels=24 * stride) for stride in (8, 16, 32)]


RELU_NORM = Op(
    name="relu_norm",
    kernels={"cuda": Kernels("Triton", ("two_passes",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(2, 9, 11, channels=40),),
    in_model=_in_model,
)
