"""The ConvNeXt block (Liu et al., CVPR 2022) in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..depthwise.reference import depthwise_reference


class Weights(NamedTuple):
    """A block's parameters, or their gradients."""

    conv_weight: Tensor
    conv_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor
    scale: Tensor | None = None


def block_reference(
    x: Tensor,
    weights: Weights,
    sample_scale: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    approximate: str,
) -> Tensor:
    """[B, H, W, C] to the same shape. The branch computes in `dtype`, up to the layer scale."""
    low = Weights(*(weight.to(dtype) for weight in weights[:-1]))
    y = depthwise_reference(
        x.to(dtype), low.conv_weight, low.conv_bias, low.norm_weight, low.norm_bias, eps
    )
    y = F.gelu(F.linear(y, low.fc1_weight, low.fc1_bias), approximate=approximate)
    y = F.linear(y, low.fc2_weight, low.fc2_bias)
    if weights.scale is not None:
        y = y * weights.scale
    if sample_scale is not None:
        y = y * sample_scale.to(y.dtype)[:, None, None, None]
    return x + y
