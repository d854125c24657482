"""Each op by the method that its paper's code uses, written anew."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-16


def unfold_attention(qkv: Tensor, heads: int = 12, dilations: Sequence[int] = (1, 2, 3)) -> Tensor:
    """DilateFormer's way: unfold, then two batched matmuls. [B, 3C, H, W] to [B, H, W, C]."""
    batch, _, height, width = qkv.shape
    group_heads, pixels = heads // len(dilations), height * width
    d = qkv.shape[1] // (3 * heads)
    groups = qkv.unflatten(1, (3, len(dilations), group_heads * d)).unbind(2)
    outputs = []
    for group, r in zip(groups, dilations, strict=True):
        q, k, v = group.unbind(1)
        keys, values = (
            F.unfold(x, 3, dilation=r, padding=r).view(batch, group_heads, d, 9, pixels)
            for x in (k, v)
        )
        queries = q.reshape(batch, group_heads, d, 1, pixels).permute(0, 1, 4, 3, 2)
        weights = (queries @ keys.permute(0, 1, 4, 2, 3) * d**-0.5).softmax(-1)
        mixed = weights @ values.permute(0, 1, 4, 3, 2)
        outputs.append(mixed.transpose(1, 2).reshape(batch, height, width, -1))
    return torch.cat(outputs, dim=3)


def _mix(weight: Tensor, kernel_gate: Tensor, spatial_gate: Tensor | None) -> Tensor:
    gate = kernel_gate[:, :, None, None, None, None]
    if spatial_gate is not None:
        gate = gate * spatial_gate[:, None, None, None]
    return (gate * weight).sum(1)


def broadcast_aggregation(
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
) -> Tensor:
    """ODConv's way: n gated copies of the weight for each sample, summed."""
    channel_gate = out_gate[:, :, None] * in_gate[:, None]
    return _mix(weight, kernel_gate, spatial_gate) * channel_gate[..., None, None]


def grouped_dynamic_conv(
    x: Tensor,
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
) -> Tensor:
    """ODConv's way: the channel gates scale the maps, and each sample is a group."""
    kernels = _mix(weight, kernel_gate, spatial_gate).flatten(0, 1)
    groups = (x * in_gate[:, :, None, None]).flatten(0, 1)[None]
    y = F.conv2d(groups, kernels, padding=weight.shape[3] // 2, groups=len(x))
    return y[0].unflatten(0, (len(x), -1)) * out_gate[:, :, None, None]


def _dense_image(density: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """One image against the whole [N, h * w] kernel, with the host's checks of each iteration."""
    y, x = (torch.arange(side, device=points.device) * 8 + 4 for side in density.shape)
    distances = ((points[:, 1:] - y)[:, :, None] ** 2 + (points[:, :1] - x)[:, None] ** 2).flatten(
        1
    )
    kernel = torch.exp(distances / -10)
    b = density.flatten() / (density.sum() + 1e-6)
    u = a = points.new_full((len(points),), 1 / len(points))
    for iteration in range(1, 101):
        v = b / (u @ kernel + EPS)
        u = a / (kernel @ v + EPS)
        if u.isnan().any() or v.isnan().any() or u.isinf().any() or v.isinf().any():
            raise FloatingPointError("the dense Sinkhorn diverged")
        if iteration % 10 == 0:
            (b - u @ kernel * v).square().sum().item()  # Its test for convergence.
    return 10 * torch.log(v + EPS).view_as(density), u @ (kernel * distances) @ v


def dense_sinkhorn(density: Tensor, points: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """DM-Count's way: dense, and an image at a time."""
    empty = torch.zeros_like(density[0]), density.new_zeros(())
    images = zip(density.detach(), points.split(offsets.diff().tolist()), strict=True)
    betas, costs = zip(
        *(_dense_image(z, xy) if len(xy) else empty for z, xy in images), strict=True
    )
    return torch.stack(betas), torch.stack(costs)
