"""Sinkhorn's kernels, plans, limits and sample inputs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..declaration import Images, Inputs, Kernels, Op

MAX_ELEMENTS = 2**30

# One block runs all iterations of an image, if its map fits shared memory. That saves 200 launches,
# and uses one multiprocessor. Only a race on real points can tell when many blocks are faster: the
# host cannot count the points without waiting, and the rows of `points` may be mostly padding.
ONE_BLOCK, MANY_BLOCKS = "one_block", "many_blocks"


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    stride: int = 8
    reg: float = 10.0
    iterations: int = 100


def _limit(shape: Shape) -> str | None:
    if shape.batch * shape.height * shape.width > MAX_ELEMENTS:
        return "it takes up to 2**30 cells in a batch"
    return None


def _call(shape: Shape, *inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    from .op import sinkhorn

    options |= {"stride": shape.stride, "reg": shape.reg, "iterations": shape.iterations}
    return sinkhorn(*inputs, **options)


def _draw(shape: Shape, dtype: torch.dtype) -> Inputs:
    """A ragged batch with a head in every fifth cell, as in ShanghaiTech A."""
    counts = torch.linspace(1.8, 0.2, shape.batch) * shape.height * shape.width / 5
    offsets = torch.cat([torch.zeros(1), counts.ceil().cumsum(0)]).long()
    size = shape.stride * torch.tensor([shape.width, shape.height])
    density = torch.rand(shape.batch, shape.height, shape.width).to(dtype)
    return [density, torch.rand(int(offsets[-1]), 2) * size, offsets]


def _workload(inputs: Inputs) -> str:
    _, _, offsets = inputs
    assert offsets is not None
    mean = int(offsets[-1] - offsets[0]) / max(len(offsets) - 1, 1)
    return f"about {4 ** round(math.log(max(mean, 1), 4))} points an image"


def _in_model(images: Images) -> list[Shape]:
    return [Shape(*images.at(8))]


SINKHORN = Op(
    name="sinkhorn",
    kernels={"cuda": Kernels("CUDA", (ONE_BLOCK, MANY_BLOCKS)), "cpu": Kernels("C++", ("simd",))},
    limit=_limit,
    call=_call,
    draw=_draw,
    small=(Shape(3, 9, 11, iterations=5),),
    in_model=_in_model,
    differentiable=False,
    workload=_workload,
)
