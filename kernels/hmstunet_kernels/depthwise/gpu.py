"""Launches the Triton depthwise kernels. Their tilings are not yet measured on a GPU."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import dense
from ..layer_norm import gpu as norm
from ..triton_launch import PROGRAMS, Constants, launch, parts_for, power_of_two
from . import kernels


@functools.cache
def _constants(
    kind: str, channels: int, size: int, itemsize: int, mirrored: bool = False
) -> Constants:
    shared = {"CHANNELS": channels, "K": size, "MIRRORED": mirrored}
    if kind == "banded":
        return Constants(**shared, BLOCK_C=8, LINES=32, RUN=16, WARPS=8)
    # Up to 128 bytes of a pixel, and 64 where that divides the channels and 128 does not.
    lanes = 16 // itemsize
    block_c = min(
        max(power_of_two(channels), lanes), 4 * lanes if channels % (8 * lanes) else 8 * lanes
    )
    rows = 128 * lanes // block_c
    return Constants(
        **shared, BLOCK_C=block_c, LINES=rows // 8 if kind == "taps" else rows, RUN=8, WARPS=4
    )


def _blocks(x: Tensor, constants: Constants) -> tuple[int, int]:
    """How many blocks cover the pixels, and how many the channels."""
    (batch, height, width, channels), tile = x.shape, constants.values
    down, across = -(-batch * height // tile["LINES"]), -(-width // tile["RUN"])
    return down * across, -(-channels // tile["BLOCK_C"])


def _sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0] * x.shape[1], x.shape[1], x.shape[2]


def convolve(x: Tensor, taps: Tensor, *, mirrored: bool = False, banded: bool = False) -> Tensor:
    """`x` is dense, and `taps` is [K, K, C] in its dtype. Tensor cores take only 16-bit dtypes."""
    kind = "banded" if banded and x.dtype != torch.float32 else "strips"
    constants = _constants(kind, x.shape[3], len(taps), x.dtype.itemsize, mirrored)
    kernel = (
        kernels.depthwise_banded_kernel if kind == "banded" else kernels.depthwise_strips_kernel
    )
    pixel_blocks, channel_blocks = _blocks(x, constants)
    out = x.new_empty(x.shape)
    launch(kernel, x.device, pixel_blocks * channel_blocks, constants, x, taps, out, *_sizes(x))
    return out


def taps_gradient_parts(grad_z: Tensor, x: Tensor, size: int) -> Tensor:
    """[parts, K, K, C], in fp32."""
    channels = x.shape[3]
    constants = _constants("taps", channels, size, x.dtype.itemsize)
    pixel_blocks, channel_blocks = _blocks(x, constants)
    parts = parts_for(pixel_blocks, rows=8, most=PROGRAMS // channel_blocks)
    partials = x.new_empty((parts, size, size, channels), dtype=torch.float32)
    kernel = kernels.depthwise_taps_backward_kernel
    launch(kernel, x.device, parts * channel_blocks, constants, x, grad_z, partials, *_sizes(x))
    return partials


def weight_gradient(parts: Tensor) -> Tensor:
    return parts.sum(0).permute(2, 0, 1)[:, None]


def _taps(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight[:, 0].permute(1, 2, 0).to(dtype, memory_format=torch.contiguous_format, copy=True)


def forward(x: Tensor, parameters: Sequence[Tensor], out: Tensor, eps: float) -> None:
    weight, bias, gain, shift = parameters
    norm.forward(convolve(dense(x), _taps(weight, x.dtype)), gain, shift, eps, bias=bias, out=out)


def backward(
    grad_out: Tensor, x: Tensor, parameters: Sequence[Tensor], needs: Sequence[bool], eps: float
) -> list[Tensor | None]:
    """The gradients of x and the parameters, in any dtype. Those not needed may be None."""
    weight, bias, gain, shift = parameters
    x, taps = dense(x), _taps(weight, x.dtype)
    normalised, rstd = torch.empty_like(x), x.new_empty(x.shape[:3], dtype=torch.float32)
    grad_z = convolve(x, taps)  # It holds z until z has been normalised.
    norm.forward(grad_z, gain, shift, eps, bias=bias, normalised=normalised, rstd=rstd)
    sums = norm.backward(grad_out, normalised, rstd, gain, grad_z=grad_z)
    grad_x = convolve(grad_z, taps, mirrored=True) if needs[0] else None
    grad_weight = weight_gradient(taps_gradient_parts(grad_z, x, len(taps))) if needs[1] else None
    return [grad_x, grad_weight, *sums]
