"""The training loss (eq. 9-12 of the paper, after DM-Count)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hmstunet_kernels import Backend, backend_for, sinkhorn


class LossTerms(NamedTuple):
    """`total` is what to minimise. The others are unweighted and detached, for reports."""

    total: Tensor
    count: Tensor  # type: ignore[assignment]  # Hides tuple.count.
    transport: Tensor
    """The transport cost, summed over the batch. Eq. 11's own value is 0 by construction."""
    variation: Tensor


class DMCountLoss(nn.Module):
    """Count error, plus weighted optimal transport and total variation (eq. 9).

    Count and variation are means over the batch, and transport is a sum. An image with no points
    gets the count term alone. Computes in fp32 under any autocast, and never waits for the host.
    """

    def __init__(
        self,
        transport_weight: float = 0.1,
        variation_weight: float = 0.1,
        *,
        stride: int = 8,
        reg: float = 10.0,
        iterations: int = 100,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.transport_weight = transport_weight
        self.variation_weight = variation_weight
        self.stride = stride
        self.reg = reg
        self.iterations = iterations
        self.backend = backend

    def forward(
        self,
        density: Tensor,
        points: Tensor | Sequence[Tensor],
        offsets: Tensor | None = None,
        *,
        batch_size: int | None = None,
    ) -> LossTerms:
        """
        Args:
            density: [B, 1, h, w].
            points: (x, y) pixels: a list of [N, 2], one for each image, or [capacity, 2] with
                `offsets`. A point outside the map counts in N, and lies in no cell.
            offsets: [B + 1]. Image b owns rows `offsets[b]:offsets[b + 1]`.
            batch_size: The size of the whole batch, when this call sees a part of it. The parts'
                terms and gradients then add up to the whole batch's.
        """
        if density.dim() != 4 or density.shape[1] != 1:
            raise ValueError(f"density must have shape [B, 1, h, w], got {list(density.shape)}")
        if offsets is None:
            points, offsets = _pack(points, density)
        elif not isinstance(points, Tensor):
            raise TypeError("with offsets, points must be one tensor of shape [capacity, 2]")
        z = density[:, 0].to(torch.promote_types(density.dtype, torch.float32))
        beta, cost = self.solve(z, points, offsets)
        # Only element-wise ops and sums follow, and autocast lowers none of those.
        histogram = _points_per_cell(points, offsets, z.shape, self.stride)
        z, beta = z.flatten(1), beta.flatten(1)
        heads = offsets.diff()[:, None].to(z.dtype)
        mass = z.sum(1, keepdim=True)
        images = batch_size or max(z.shape[0], 1)

        count = (mass - heads).abs().sum() / images  # eq. 10
        with torch.no_grad():
            slope = (mass * beta - (beta * z).sum(1, keepdim=True)) / (mass * mass + 1e-8)
        transport = (slope * (z - z.detach())).sum()  # eq. 11: the value 0, the gradient `slope`
        difference = z / (mass + 1e-6) - histogram / (heads + 1e-6)
        variation = (heads * difference.abs()).sum() / images  # eq. 12

        total = count + self.transport_weight * transport + self.variation_weight * variation
        return LossTerms(total, count.detach(), cost.sum(), variation.detach())

    def solve(self, density: Tensor, points: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The transport problem's dual potential and cost, as `sinkhorn` gives them."""
        return sinkhorn(
            density,
            points,
            offsets,
            stride=self.stride,
            reg=self.reg,
            iterations=self.iterations,
            backend=backend_for("sinkhorn", self.backend, density.device),
        )


def _pack(points: Tensor | Sequence[Tensor], density: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(points, Tensor) and points.dim() != 3:
        raise TypeError("points must be a list with an [N, 2] tensor per image, or have offsets")
    if len(points) != density.shape[0]:
        raise ValueError(f"points has {len(points)} images, and density has {density.shape[0]}")
    rows = [density.new_empty((0, 2), dtype=torch.float32)]
    for index, image_points in enumerate(points):
        if not isinstance(image_points, Tensor):
            raise TypeError(f"points[{index}] must be a tensor, got {type(image_points).__name__}")
        if image_points.numel() and image_points.shape[1:] != (2,):
            raise ValueError(f"points[{index}] must be [N, 2], got {list(image_points.shape)}")
        rows.append(image_points.reshape(-1, 2).to(density.device))
    offsets = torch.tensor(list(itertools.accumulate(len(part) for part in rows)))
    return torch.cat(rows), offsets.to(density.device, non_blocking=True)


def _points_per_cell(points: Tensor, offsets: Tensor, shape: Sequence[int], stride: int) -> Tensor:
    """[B, h * w] integers. Integer sums repeat exactly, and no shape depends on a value."""
    batch, height, width = shape
    rows = torch.arange(points.shape[0], device=points.device)
    image = torch.searchsorted(offsets.contiguous(), rows, right=True) - 1
    x, y = (points.detach().float() / stride).unbind(1)
    inside = (image >= 0) & (image < batch) & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    # A flip takes a point on the left edge to the right edge, which belongs to the last cell.
    cell = (image * height + y.long().clamp(max=height - 1)) * width + x.long().clamp(max=width - 1)
    counts = rows.new_zeros(batch * height * width + 1)
    counts = counts.scatter_add(0, torch.where(inside, cell + 1, 0), torch.ones_like(rows))
    return counts[1:].view(batch, height * width)
