"""Launches the Triton LayerNorm kernels."""

import functools

import torch
from torch import Tensor

from ..checks import dense
from ..triton_launch import Constants, launch, parts_for, power_of_two
from . import kernels


@functools.cache
def _constants(channels: int, registers: int | None = None) -> Constants:
    """Eight elements a thread: 128 bits of a 16-bit dtype."""
    columns = max(power_of_two(channels), 8)
    rows = 2048 // columns
    return Constants(CHANNELS=channels, COLUMNS=columns, ROWS=rows, WARPS=8, REGISTERS=registers)


def forward(
    z: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    normalised: Tensor | None = None,
    rstd: Tensor | None = None,
) -> None:
    """Normalises `z + bias`, and fills the outputs that are given."""
    constants, pixels = _constants(z.shape[-1]), z.numel() // z.shape[-1]
    vectors = [x if x is None else dense(x) for x in (bias, gain, shift)]
    programs = -(-pixels // constants.values["ROWS"])
    arguments = (dense(z), *vectors, out, normalised, rstd, eps, pixels)
    launch(kernels.norm_forward_kernel, z.device, programs, constants, *arguments)


def backward_in_parts(
    grad_out: Tensor,
    normalised: Tensor,
    rstd: Tensor,
    gain: Tensor,
    *,
    grad_z: Tensor,
    unit: Tensor | None = None,
) -> Tensor:
    """Fills `grad_z`. Returns [parts, 3, C], whose sum is the bias's, gain's and shift's
    gradients."""
    channels, pixels = gain.shape[0], rstd.numel()
    partials = rstd.new_empty((parts_for(pixels), 3, channels), dtype=torch.float32)
    arguments = (dense(grad_out), unit, normalised, rstd, dense(gain), grad_z, partials, pixels)
    constants = _constants(channels, registers=128)  # Left to choose, ptxas takes 64 and spills.
    launch(kernels.norm_backward_kernel, rstd.device, len(partials), constants, *arguments)
    return partials


def backward(
    grad_out: Tensor, normalised: Tensor, rstd: Tensor, gain: Tensor, *, grad_z: Tensor
) -> Tensor:
    return backward_in_parts(grad_out, normalised, rstd, gain, grad_z=grad_z).sum(0)
