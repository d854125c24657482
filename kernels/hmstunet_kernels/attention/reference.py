"""Dilated window attention in plain PyTorch: one shifted slice per tap."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int,
    dilations: Sequence[int],
    scale: float,
    masked: bool,
) -> Tensor:
    """All tensors are [B, H, W, heads, d]. Computes in the dtype of its inputs."""
    groups = [x.split(q.shape[3] // len(dilations), dim=3) for x in (q * scale, k, v)]
    outputs = []
    for q_r, k_r, v_r, r in zip(*groups, dilations, strict=True):
        logits = torch.stack([(q_r * tap).sum(-1) for tap in _taps(k_r, kernel_size, r)])
        if masked:
            inside = torch.stack(_taps(torch.ones_like(k_r[:1, :, :, :1, :1]), kernel_size, r))
            logits = logits.masked_fill(inside[..., 0] == 0, -torch.inf)
        weights = logits.softmax(0).unsqueeze(-1).unbind()
        terms = [p * tap for p, tap in zip(weights, _taps(v_r, kernel_size, r), strict=True)]
        outputs.append(sum(terms[1:], terms[0]))
    return torch.cat(outputs, dim=3)


def _taps(x: Tensor, kernel_size: int, r: int) -> list[Tensor]:
    """`x` shifted to each tap of the window, with zeros outside the map."""
    height, width = x.shape[1:3]
    # Any step past the map gives the same zeros, so a huge one need not be padded for. Small
    # ones are left alone, which keeps the map's size out of traced graphs.
    dy, dx = (min(r, height), min(r, width)) if r > 32 else (r, r)
    pad_y, pad_x = dy * (kernel_size // 2), dx * (kernel_size // 2)
    padded = F.pad(x, (0, 0, 0, 0, pad_x, pad_x, pad_y, pad_y))
    return [
        padded[:, a * dy : a * dy + height, b * dx : b * dx + width]
        for a in range(kernel_size)
        for b in range(kernel_size)
    ]
