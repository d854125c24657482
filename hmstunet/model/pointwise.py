"""A linear layer over the channels of a map."""

import torch.nn.functional as F
from torch import Tensor


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on [B, H, W, C].

    On the CPU it runs as a 1 x 1 convolution, which oneDNN takes. On an AMD EPYC that is twice as
    fast as the MKL matmul behind `F.linear`.
    """
    if x.device.type != "cpu":
        return F.linear(x, weight, bias)
    return F.conv2d(x.permute(0, 3, 1, 2), weight[:, :, None, None], bias).permute(0, 2, 3, 1)
