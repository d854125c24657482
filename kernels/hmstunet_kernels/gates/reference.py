"""The small network that gives a dynamic convolution its gates, in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Weights(NamedTuple):
    squeeze: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    expand: Tensor
    expand_bias: Tensor


def gates_reference(means: Tensor, weights: Weights, sizes: Sequence[int], eps: float) -> Tensor:
    """From [B, C] to each gate [B, size], flattened and joined."""
    hidden = F.linear(means, weights.squeeze)
    hidden = F.layer_norm(hidden, hidden.shape[1:], weights.norm_weight, weights.norm_bias, eps)
    first, *others = F.linear(hidden.relu(), weights.expand, weights.expand_bias).split(
        list(sizes), 1
    )
    return torch.cat([first.softmax(1).flatten(), *(x.sigmoid().flatten() for x in others)])
