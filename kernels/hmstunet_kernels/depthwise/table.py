"""The parameters as the kernels read them."""

import torch
from torch import Tensor


def as_table(weight: Tensor, *vectors: Tensor) -> Tensor:
    """fp32 [K * K + 3, C]: a row for each tap, then the bias and LayerNorm's weight and bias."""
    rows = [weight.flatten(1).T, *(vector[None] for vector in vectors)]
    return torch.cat(rows).float().contiguous()
