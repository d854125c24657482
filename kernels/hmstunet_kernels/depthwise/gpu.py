"""Launches the Triton depthwise kernels. Their tilings are not yet measured on a GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import dense
from ..triton_launch import Constants, launch
from . import kernels
from .table import as_table

WEIGHT_PROGRAMS = 528  # Four for each multiprocessor of an H100.


@functools.cache
def _constants(channels: int, size: int, whole_pixels: bool) -> Constants:
    block_c = max(1 << (channels - 1).bit_length(), 8)
    if whole_pixels:  # Four channels a thread: 128 bits of the fp32 parameters.
        warps, rows, per_thread = 16, 8, 4
    else:  # Two, because a thread holds K * K sums for each.
        warps, rows, per_thread, block_c = 8, 4, 2, min(block_c, 32)
    columns = 32 * warps * per_thread // block_c
    return Constants(
        CHANNELS=channels,
        K=size,
        TAPS=size**2,
        BLOCK_C=block_c,
        COLUMNS=columns,
        ROWS=rows,
        WARPS=warps,
    )


class _Plan:
    """How one kind of tile covers x."""

    def __init__(self, x: Tensor, size: int, whole_pixels: bool = True) -> None:
        batch, height, width, channels = x.shape
        self.device = x.device
        self.constants = _constants(channels, size, whole_pixels)
        tile = self.constants.values
        blocks = -(-width * -(-height // tile["ROWS"]) // tile["COLUMNS"])
        self.sizes = (height, width, blocks)
        self.all_blocks = batch * blocks
        self.channel_blocks = -(-channels // tile["BLOCK_C"])

    def run(self, kernel: Any, programs: int, *arguments: Any) -> None:
        warps = self.constants.values["WARPS"]
        launch(kernel, self.device, programs, warps, *arguments, *self.sizes, self.constants)


def forward(x: Tensor, parameters: Sequence[Tensor], out: Tensor, eps: float) -> None:
    plan = _Plan(x, parameters[0].shape[3])
    table = as_table(*parameters)
    plan.run(kernels.depthwise_forward_kernel, plan.all_blocks, dense(x), table, out, eps)


def backward(
    grad_out: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    eps: float,
) -> None:
    """Fills `grads`, which are for x and then the parameters, wherever they are not None."""
    grad_x, grad_weight, *grad_vectors = grads
    size, channels = parameters[0].shape[3], x.shape[3]
    x, table, plan = dense(x), as_table(*parameters), _Plan(x, size)
    grad_z = torch.empty_like(x)
    partials = table.new_empty((plan.all_blocks, 3, channels))
    tensors = (x, table, dense(grad_out), grad_z, partials)
    plan.run(kernels.depthwise_norm_backward_kernel, plan.all_blocks, *tensors, eps)
    for grad, total in zip(grad_vectors, partials.sum(0), strict=True):
        if grad is not None:
            grad.copy_(total)
    if grad_x is not None:
        plan.run(kernels.depthwise_input_backward_kernel, plan.all_blocks, grad_z, table, grad_x)
    if grad_weight is not None:
        plan = _Plan(x, size, whole_pixels=False)
        parts = min(plan.all_blocks, WEIGHT_PROGRAMS // plan.channel_blocks)
        partials = table.new_empty((parts, size * size, channels))
        arguments = (x, grad_z, partials, plan.all_blocks, parts)
        plan.run(kernels.depthwise_weight_backward_kernel, parts * plan.channel_blocks, *arguments)
        grad_weight.view(channels, -1).copy_(partials.sum(0).T)
