"""A dynamic convolution's gate network: registered ops, the Function and the function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_tensor, compute_dtype
from ..declaration import REFERENCE
from ..registry import register
from .declaration import GATES, Shape
from .reference import Weights, gates_reference


def _new_output(inputs: Sequence[Tensor], sizes: Sequence[int], eps: float) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape[0] * sum(sizes), dtype=torch.float32)


@register("gates_forward", fake=_new_output)
def gates_forward(inputs: Sequence[Tensor], sizes: Sequence[int], eps: float) -> Tensor:
    out = _new_output(inputs, sizes, eps)
    if out.numel():
        backends.launcher(__package__, out.device).forward(inputs, out, sizes, eps)
    return out


def _new_gradients(
    grad_out: Tensor, out: Tensor, inputs: Sequence[Tensor], *_: object
) -> list[Tensor]:
    means, *weights = inputs
    return [means.new_empty(means.shape), out.new_empty(sum(x.numel() for x in weights))]


@register("gates_backward", fake=_new_gradients)
def gates_backward(
    grad_out: Tensor, out: Tensor, inputs: Sequence[Tensor], sizes: Sequence[int], eps: float
) -> list[Tensor]:
    """The gradient of the means, and those of all the weights, flattened and joined."""
    if not out.numel():
        return [grad.zero_() for grad in _new_gradients(grad_out, out, inputs)]
    return backends.launcher(__package__, out.device).backward(grad_out, out, inputs, sizes, eps)


class GatesFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        out = gates_forward(inputs, *settings)
        ctx.save_for_backward(out, *inputs)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, means, *weights = ctx.saved_tensors
        grad_means, joined = gates_backward(grad_out, out, [means, *weights], *ctx.settings)
        parts = zip(joined.split([x.numel() for x in weights]), weights, strict=True)
        return None, grad_means, *(grad.view(x.shape).to(x.dtype) for grad, x in parts)


def gate_network(
    means: Tensor,
    *weights: Tensor,
    sizes: Sequence[int],
    eps: float = 1e-5,
    backend: Backend = "auto",
) -> Tensor:
    """Linear, LayerNorm, ReLU and linear, then a softmax for the first gate and sigmoids for the
    rest.

    It computes in fp32 under any autocast. The kernel gives first derivatives in reverse mode.

    Args:
        means: [B, C].
        weights: In the order of `Weights`.
        sizes: Of each gate. They add up to the last layer's width.

    Returns:
        Each gate [B, size], flattened and joined, so that splitting them copies nothing.
    """
    check_tensor("means", means, ("B", "C"))
    named, (batch, channels) = Weights(*weights), means.shape
    check_tensor("squeeze", named.squeeze, ("hidden", channels), means.device)
    hidden, total = named.squeeze.shape[0], sum(sizes)
    shapes = (hidden,), (hidden,), (total, hidden), (total,)
    for name, weight, shape in zip(Weights._fields[1:], weights[1:], shapes, strict=True):
        check_tensor(name, weight, shape, means.device)
    inputs, dtype = (means, *weights), compute_dtype(means)
    if (
        backends.choose(GATES, Shape(batch, channels, hidden, tuple(sizes)), inputs, dtype, backend)
        != REFERENCE
    ):
        return GatesFunction.apply((tuple(sizes), eps), *inputs)
    with autocast_off(means.device):
        means, *wide = (x.to(torch.promote_types(dtype, torch.float32)) for x in inputs)
        return gates_reference(means, Weights(*wide), sizes, eps)
