"""ConvNeXt's depthwise convolution and LayerNorm in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def depthwise_reference(
    x: Tensor, weight: Tensor, bias: Tensor, norm_weight: Tensor, norm_bias: Tensor, eps: float
) -> Tensor:
    """[B, H, W, C] to the same shape. Computes in the dtype of its inputs."""
    channels = x.shape[3]
    y = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=weight.shape[3] // 2, groups=channels)
    return F.layer_norm(y.permute(0, 2, 3, 1), (channels,), norm_weight, norm_bias, eps)
