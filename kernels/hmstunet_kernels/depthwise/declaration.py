"""The depthwise op's kernels, plans, limits and sample inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import map_limit
from ..declaration import REFERENCE, Images, Inputs, Kernels, Op

MAX_KERNEL_SIZE = 7
MAX_CHANNELS = 2048


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    kernel_size: int = 7


def limit(shape: Any) -> str | None:
    if shape.kernel_size > MAX_KERNEL_SIZE or shape.channels > MAX_CHANNELS:
        return (
            f"it takes k up to {MAX_KERNEL_SIZE} and up to {MAX_CHANNELS} channels, "
            f"got {shape.kernel_size} and {shape.channels}"
        )
    return map_limit(shape.height, shape.width)


def _call(_: Shape, *inputs: Tensor, **options: Any) -> Tensor:
    from .op import depthwise_conv_norm

    return depthwise_conv_norm(*inputs, **options)


def draw(shape: Any, dtype: torch.dtype) -> Inputs:
    channels, size = shape.channels, shape.kernel_size
    x = torch.randn(shape.batch, shape.height, shape.width, channels).to(dtype)
    vectors = [torch.randn(channels) for _ in range(3)]
    return [x, torch.randn(channels, 1, size, size) / size, *vectors]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(stride), channels=24 * stride) for stride in (4, 8, 16, 32)]


DEPTHWISE = Op(
    name="depthwise",
    # On a GPU the reference is cuDNN, which stays until a race on the user's card says otherwise.
    kernels={"cuda": Kernels("Triton", (REFERENCE, "strips")), "cpu": Kernels("C++", ("simd",))},
    limit=limit,
    call=_call,
    draw=draw,
    small=(Shape(1, 3, 4, channels=8, kernel_size=3), Shape(2, 5, 9, channels=24)),
    in_model=_in_model,
)
