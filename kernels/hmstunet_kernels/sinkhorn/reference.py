"""DM-Count's Sinkhorn iterations in plain PyTorch: batched, with K kept as Ky * Kx."""

from collections.abc import Callable

import torch
from torch import Tensor

EPS = 1e-16  # Part of the loss's definition: it caps u and v, and so shapes the gradient.
MASS_EPS = 1e-6


def iterate(u: Tensor, a: Tensor, b: Tensor, ky: Tensor, kx: Tensor) -> tuple[Tensor, Tensor]:
    """One iteration. u and a are [B, N, 1], b is [B, h, w], ky [B, N, h] and kx [B, N, w]."""
    v = b / (ky.mT @ (u * kx) + EPS)
    return a / ((ky @ v * kx).sum(2, keepdim=True) + EPS), v


def sinkhorn_reference(
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    stride: int,
    reg: float,
    iterations: int,
    longest: int,
    step: Callable[..., tuple[Tensor, Tensor]] = iterate,
) -> tuple[Tensor, Tensor]:
    """Every image is padded to `longest` points, which must be enough for each of them."""
    counts = offsets.diff()[:, None, None]
    slots = torch.arange(longest, device=points.device)
    used = slots[:, None] < counts
    rows = (offsets[:-1, None] + slots).clamp(0, max(points.shape[0] - 1, 0))
    xy = points[rows].where(used, 0)

    def squared_distances(coordinate: Tensor, cells: int) -> Tensor:
        centres = (torch.arange(cells, device=xy.device, dtype=xy.dtype) + 0.5) * stride
        return (coordinate - centres).square().clamp(max=torch.finfo(xy.dtype).max)

    dy2 = squared_distances(xy[..., 1:], density.shape[1])
    dx2 = squared_distances(xy[..., :1], density.shape[2])
    ky, kx = torch.exp(-dy2 / reg), torch.exp(-dx2 / reg)
    b = density / (density.sum((1, 2), keepdim=True) + MASS_EPS)
    u = a = used.to(b.dtype) / counts.clamp(min=1)
    for _ in range(iterations):
        u, v = step(u, a, b, ky, kx)
    beta = torch.where(counts > 0, reg * torch.log(v + EPS), 0)
    cost = (u * ((ky * dy2) @ v * kx + ky @ v * (kx * dx2))).sum((1, 2))
    return beta, cost
