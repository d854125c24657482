"""The gate network's kernel, limits and sample inputs. A CPU has no launches to save."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..declaration import Images, Inputs, Kernels, Op

MAX_HIDDEN = 128
MAX_KERNELS = 64


class Shape(NamedTuple):
    batch: int
    channels: int
    hidden: int
    sizes: tuple[int, ...]
    """Of each gate. The first is a softmax, and the others are sigmoids."""


def _limit(shape: Shape) -> str | None:
    if shape.hidden > MAX_HIDDEN or shape.sizes[0] > MAX_KERNELS:
        return (
            f"it takes up to {MAX_HIDDEN} hidden channels and {MAX_KERNELS} kernels, "
            f"got {shape.hidden} and {shape.sizes[0]}"
        )
    return None


def _call(shape: Shape, *inputs: Tensor, **options: Any) -> Tensor:
    from .op import gate_network

    return gate_network(*inputs, sizes=shape.sizes, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    batch, channels, hidden, sizes = shape
    return [
        torch.randn(batch, channels).to(dtype),
        torch.randn(hidden, channels) / channels**0.5,
        torch.randn(hidden),
        torch.randn(hidden),
        torch.randn(sum(sizes), hidden) / hidden**0.5,
        torch.randn(sum(sizes)),
    ]


def _in_model(images: Images) -> list[Shape]:
    return [Shape(images.batch, n, max(n // 16, 16), (4, n, n)) for n in (192, 384, 768)]


GATES = Op(
    name="gates",
    kernels={"cuda": Kernels("Triton", ("per_sample",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(6, channels=150, hidden=20, sizes=(4, 9, 150, 24)),),
    in_model=_in_model,
)
