"""Kernel aggregation in plain PyTorch, and the per-sample convolution that every backend uses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..pointwise.reference import pointwise_reference


def aggregate_reference(
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
) -> Tensor:
    """[n, O, I, k, k] to [B, O, I, k, k] (eq. 8). Computes in the dtype of its inputs."""
    mixed = torch.einsum("bn,noiyx->boiyx", kernel_gate, weight)
    column_gate = in_gate[:, :, None, None]
    if spatial_gate is not None:
        column_gate = column_gate * spatial_gate[:, None]
    return mixed * column_gate[:, None] * out_gate[:, :, None, None, None]


def convolve_per_sample(x: Tensor, kernels: Tensor, stride: int, dilation: int) -> Tensor:
    """Convolve each x[b] with kernels[b], keeping the memory format of `x`."""
    batch, out_channels, in_channels, size, _ = kernels.shape
    channels_last = x.stride(1) == 1 and in_channels > 1
    if size == 1:
        if stride > 1:
            x = x[:, :, ::stride, ::stride]
        matrices = kernels.flatten(2)
        if channels_last:
            return pointwise_reference(x.permute(0, 2, 3, 1), matrices, None).permute(0, 3, 1, 2)
        return torch.bmm(matrices, x.flatten(2)).unflatten(2, x.shape[2:])

    padding = dilation * (size // 2)
    if torch.compiler.is_exporting():  # An exported convolution cannot have B groups for any B.
        columns = F.unfold(x, size, dilation, padding, stride)
        height, width = ((n + stride - 1) // stride for n in x.shape[2:])
        return torch.bmm(kernels.flatten(2), columns).unflatten(2, (height, width))
    if batch == 0:  # A convolution needs a group; the sum keeps the kernels in the graph.
        return F.conv2d(x, kernels.sum(0), None, stride, padding, dilation)
    groups = x.flatten(0, 1)[None]
    y = F.conv2d(groups, kernels.flatten(0, 1), None, stride, padding, dilation, batch)
    y = y[0].unflatten(0, (batch, out_channels))
    return y.contiguous(memory_format=torch.channels_last) if channels_last else y
