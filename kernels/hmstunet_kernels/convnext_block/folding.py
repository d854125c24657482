"""Launches weight_kernels.py: a block's weights as the GPU's products take them, and back."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import dense
from ..triton_launch import Constants, launch, power_of_two
from . import weight_kernels
from .declaration import Stages
from .problem import Block


class ForBackward(NamedTuple):
    """What is saved of the folded weights. Matrices are [hidden, C], in the branch's dtype."""

    taps: Tensor
    fc1_bias: Tensor
    unit: Tensor
    fc1_back: Tensor
    """fc1 without LayerNorm's gain."""
    fc2_back: Tensor
    """fc2 with the layer scale, in units."""


class Folded(NamedTuple):
    taps: Tensor
    fc1: Tensor
    fc1_bias: Tensor
    fc2: Tensor


class MlpGradients(NamedTuple):
    """In fp32. fc1's is for the normalised pixels and in units, and fc2's lacks the layer scale."""

    fc1: Tensor
    fc1_bias_parts: Tensor
    fc2: Tensor


@functools.cache
def _constants(hidden: int, channels: int, size: int, stages: Stages, folding: bool) -> Constants:
    return Constants(
        HIDDEN=hidden,
        CHANNELS=channels,
        ALL_CHANNELS=power_of_two(channels),
        TAPS=size * size,
        TAPS_FIRST=stages.convolution != "cudnn",
        FC2_TURNED=folding and stages.mlp == "on_chip",
        ROWS=16 if folding else 8,
        COLUMNS=128 if folding else 256,
        WARPS=4 if folding else 8,
    )


def new_for_backward(block: Block, stages: Stages, matrices: bool = True) -> list[Tensor]:
    weights, new = block.weights, functools.partial(block.x.new_empty, dtype=block.settings.dtype)
    channels, _, size, _ = weights.conv_weight.shape
    taps = new(
        weights.conv_weight.shape if stages.convolution == "cudnn" else (size, size, channels)
    )
    vectors = [new(shape, dtype=torch.float32) for shape in (weights.fc1_bias.shape, (1,))]
    return [taps, *vectors, *(new(weights.fc1_weight.shape) for _ in range(2 * matrices))]


def fold(block: Block, stages: Stages, saved: ForBackward | None, fc1: Tensor | None) -> Folded:
    """Also fills `saved` and `fc1`, where they are given."""
    weights, new = block.weights, functools.partial(block.x.new_empty, dtype=block.settings.dtype)
    hidden, channels = weights.fc1_weight.shape
    taps, fc1_bias, unit, *back = saved or new_for_backward(block, stages, matrices=False)
    fc1 = new((hidden, channels)) if fc1 is None else fc1
    fc2 = new((hidden, channels) if stages.mlp == "on_chip" else (channels, hidden))
    sources = [weights.conv_weight, weights.norm_weight, weights.norm_bias, weights.fc1_weight]
    sources += [weights.fc1_bias, weights.fc2_weight]
    constants = _constants(hidden, channels, weights.conv_weight.shape[3], stages, folding=True)
    launch(
        weight_kernels.fold_kernel,
        fc1.device,
        -(-hidden // constants.values["ROWS"]),
        constants,
        *map(dense, sources),
        optional(weights.scale),
        taps,
        fc1,
        fc1_bias,
        fc2,
        *(back or (None, None)),
        unit,
    )
    return Folded(taps, fc1, fc1_bias, fc2)


def unfold(
    block: Block,
    stages: Stages,
    unit: Tensor,
    mlp: MlpGradients,
    fc2_bias_parts: Tensor,
    norm_parts: Tensor,
    conv_parts: Tensor | None,
) -> list[Tensor | None]:
    """The weights' gradients, in the order of `Weights`."""
    weights, (hidden, channels) = block.weights, mlp.fc1.shape
    conv = None if conv_parts is None else unit.new_empty(weights.conv_weight.shape)
    conv_bias, gain, shift, fc2_bias, scale = (unit.new_empty(channels) for _ in range(5))
    fc1_bias = unit.new_empty(hidden)
    constants = _constants(hidden, channels, weights.conv_weight.shape[3], stages, folding=False)
    partials = (mlp.fc1_bias_parts, fc2_bias_parts, norm_parts, conv_parts)
    sources = (weights.norm_weight, weights.norm_bias, weights.fc2_weight, weights.fc2_bias)
    grads = (conv, mlp.fc1, fc1_bias, mlp.fc2, fc2_bias, scale, conv_bias, gain, shift)
    programs = sum(-(-rows // constants.values["ROWS"]) for rows in (hidden, channels))
    arguments = (*map(dense, sources), optional(weights.scale), unit, *partials, *grads)
    parts = (0 if x is None else len(x) for x in partials)
    launch(weight_kernels.unfold_kernel, unit.device, programs, constants, *arguments, *parts)
    return [conv, conv_bias, gain, shift, mlp.fc1, fc1_bias, mlp.fc2, fc2_bias, scale]


def optional(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)
