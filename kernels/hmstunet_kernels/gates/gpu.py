"""Launches the gate network's Triton kernels."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import dense
from ..triton_launch import Constants, launch, power_of_two
from . import kernels


@functools.cache
def _constants(hidden: int, channels: int, sizes: tuple[int, ...]) -> Constants:
    return Constants(
        HIDDEN=hidden,
        UNITS=power_of_two(hidden),
        CHANNELS=channels,
        GATES=len(sizes),
        SIZES=sizes,
        STARTS=(0, *itertools.accumulate(sizes)),
        PARAMETERS=hidden * (channels + 2) + (hidden + 1) * sum(sizes),
        STEP=128 if hidden <= 64 else 64,
        WARPS=8,
    )


def forward(inputs: Sequence[Tensor], out: Tensor, sizes: Sequence[int], eps: float) -> None:
    constants = _constants(*inputs[1].shape, tuple(sizes))
    launch(
        kernels.gates_forward_kernel,
        out.device,
        len(inputs[0]),
        constants,
        *map(dense, inputs),
        out,
        eps,
    )


def backward(
    grad_out: Tensor, out: Tensor, inputs: Sequence[Tensor], sizes: Sequence[int], eps: float
) -> list[Tensor]:
    means, constants = inputs[0], _constants(*inputs[1].shape, tuple(sizes))
    grad_means = means.new_empty(means.shape)
    partials = means.new_empty((len(means), constants.values["PARAMETERS"]), dtype=torch.float32)
    arguments = (*map(dense, (grad_out, out, *inputs[:-1])), grad_means, partials, eps)
    launch(kernels.gates_backward_kernel, out.device, len(means), constants, *arguments)
    return [grad_means, partials.sum(0)]
