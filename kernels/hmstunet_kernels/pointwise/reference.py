"""A linear layer over a map's channels in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pointwise_reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[B, H, W, I] to [B, H, W, O], by a weight [O, I] or [B, O, I]."""
    if weight.dim() == 2:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.flatten(1, 2), weight.mT).unflatten(1, x.shape[1:3])
    return y if bias is None else y + bias
