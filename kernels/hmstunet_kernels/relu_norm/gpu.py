"""Launches the Triton kernels of ReLU and BatchNorm."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ..checks import dense
from ..triton_launch import PROGRAMS, Constants, launch, parts_for
from . import kernels


@functools.cache
def _constants(channels: int) -> Constants:
    columns = 64 if channels % 64 == 0 else 32
    across = -(-channels // columns)
    return Constants(
        CHANNELS=channels, COLUMNS=columns, ROWS=4096 // columns, ACROSS=across, WARPS=8
    )


def run(
    inputs: Sequence[Tensor],
    moments: Tensor,
    grad_out: Tensor | None,
    outputs: Sequence[Tensor | None],
    eps: float,
) -> None:
    """The forward fills `moments` and the first of `outputs`, and the backward all three."""
    x, gain, shift = map(dense, inputs)
    constants, pixels = _constants(x.shape[3]), x.numel() // x.shape[3]
    across = constants.values["ACROSS"]
    parts = parts_for(pixels, constants.values["ROWS"], most=PROGRAMS // 2 // across)
    partials = moments.new_empty((parts, 2, x.shape[3]))
    shared = (x, grad_out if grad_out is None else dense(grad_out), moments, partials)
    launch(kernels.relu_norm_sums_kernel, x.device, parts * across, constants, *shared, pixels)
    arguments = (*shared, gain, shift, *outputs, eps, pixels, parts)
    launch(kernels.relu_norm_apply_kernel, x.device, parts * across, constants, *arguments)
