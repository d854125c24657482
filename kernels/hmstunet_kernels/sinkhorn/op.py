"""The transport loss's Sinkhorn solver: the registered op and the public function."""

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_count, check_real, check_tensor, widened
from ..declaration import REFERENCE
from ..registry import register
from . import launch
from .declaration import MAX_ELEMENTS, SINKHORN, Shape
from .reference import sinkhorn_reference

_POINT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INDEX_DTYPES = (torch.int64, torch.int32)


def _new_outputs(density: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return density.new_empty(density.shape), density.new_empty(density.shape[0])


@register("sinkhorn", fake=_new_outputs)
def sinkhorn_op(
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    stride: int,
    reg: float,
    iterations: int,
    plan: str,
) -> tuple[Tensor, Tensor]:
    """Holds both backends, so that no trace sees the host read the offsets."""
    on_host = backends.kernel_family(density.device) == "cpu"
    longest = _check_values(points, offsets) if on_host else points.shape[0]
    beta, cost = _new_outputs(density)
    if longest == 0 or density.numel() == 0:
        return beta.zero_(), cost.zero_()
    if plan != REFERENCE:
        batch, height, width = density.shape
        shape = Shape(batch, height, width, stride, reg, iterations)
        launch.solve(shape, plan, density, points, offsets, beta, cost)
        return beta, cost
    with autocast_off(density.device):
        result = sinkhorn_reference(density, points, offsets, stride, reg, iterations, longest)
    return beta.copy_(result[0]), cost.copy_(result[1])


def _check_values(points: Tensor, offsets: Tensor) -> int:
    """Check what only the values show, and return the most points that an image has."""
    bounds = offsets.tolist()
    longest = 0
    for image, (start, end) in enumerate(zip(bounds, bounds[1:], strict=False)):  # noqa: RUF007
        if end < start:
            raise ValueError(f"offsets must not decrease, got {start} then {end} for image {image}")
        longest = max(longest, end - start)
    if bounds[0] < 0 or bounds[-1] > points.shape[0]:
        raise ValueError(
            f"offsets must lie within the {points.shape[0]} points, got {bounds[0]} to {bounds[-1]}"
        )
    used = points[bounds[0] : bounds[-1]]
    # A sum is the cheap test; it can also overflow, so the rows have the last word.
    if not -torch.inf < used.sum().item() < torch.inf:
        for row in (~used.isfinite().all(1)).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"points must be finite, got {used[row].tolist()} in row {bounds[0] + row}"
            )
    return longest


def sinkhorn(
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    *,
    stride: int = 8,
    reg: float = 10.0,
    iterations: int = 100,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Transport each image's normalised density to its points, as DM-Count does (eq. 11).

    Computes in fp32 whatever autocast says, or in float64 for a float64 density. The outputs
    carry no gradient. Offsets and points are checked on the CPU; on a GPU that would wait for the
    host, so bad values give a meaningless or NaN result, but no access out of bounds.

    Args:
        density: [B, h, w], not negative. Cell j has its centre at `stride * (j + 0.5)`.
        points: [total, 2], as (x, y) in pixels. They may repeat or lie outside the map.
        offsets: [B + 1]. Image b owns rows `offsets[b]:offsets[b + 1]`; other rows are ignored.
        stride: Pixels per cell.
        reg: The entropic regulariser, in squared pixels: `K = exp(-distance**2 / reg)`.
        iterations: All of them run; the count is part of the loss's definition.
        backend: "auto", "fused" or "reference".

    Returns:
        The dual potential `beta` [B, h, w] and the transport cost [B]; zeros for an image with
        no points.
    """
    check_tensor("density", density, ("B", "h", "w"))
    device = density.device
    check_tensor("points", points, ("total", 2), device, _POINT_DTYPES + _INDEX_DTYPES)
    check_tensor("offsets", offsets, (density.shape[0] + 1,), device, _INDEX_DTYPES)
    check_count("stride", stride)
    check_real("reg", reg, above=0)
    check_count("iterations", iterations)

    if points.shape[0] > MAX_ELEMENTS:
        raise ValueError(f"points must have at most 2**30 rows, got {points.shape[0]}")

    density = widened(density.detach())
    inputs = (density, points.detach().to(density.dtype), offsets.long())
    batch, height, width = density.shape
    shape = Shape(batch, height, width, stride, reg, iterations)
    plan = backends.choose(SINKHORN, shape, inputs, density.dtype, backend)
    return sinkhorn_op(*inputs, stride, reg, iterations, plan)
