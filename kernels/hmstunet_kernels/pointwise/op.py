"""A linear layer over a map's channels: registered ops, the Function and the public function.

In fp32 on a CPU, PyTorch's matmul goes to MKL, which runs at under half speed on AMD's cores. Its
1 x 1 convolution goes to oneDNN, but only with several threads or a large batch, and it reorders
the weight on every call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_tensor, compute_dtype
from ..declaration import REFERENCE
from ..registry import delivered, new_gradients, register, spread
from . import cpu
from .declaration import POINTWISE, Shape
from .reference import pointwise_reference


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:3], weight.shape[-2]))


@register("pointwise_forward", fake=_new_output)
def pointwise_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cpu.multiply(x, weight, bias) if x.numel() else _new_output(x, weight, bias)


@register("pointwise_backward", fake=new_gradients)
def pointwise_backward(
    grad_out: Tensor, inputs: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor]:
    x, weight, _ = inputs
    assert x is not None and weight is not None
    if not x.numel():
        return [grad.zero_() for grad in new_gradients(grad_out, inputs, needs)]
    grad_out = grad_out.contiguous()
    grad_x = cpu.multiply(grad_out, weight, None, turned=True) if needs[0] else None
    others = cpu.weight_gradients(grad_out, x, weight) if any(needs[1:]) else (None, None)
    return delivered([grad_x, *others], inputs, needs)


class PointwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return pointwise_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        return tuple(spread(pointwise_backward(grad_out, ctx.saved_tensors, needs), needs))


def pointwise(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: Backend = "auto"
) -> Tensor:
    """`F.linear` on `x` [B, H, W, I], by a weight [O, I], or [B, O, I] for one to each sample.

    The kernel takes fp32, and gives first derivatives in reverse mode; any other derivative raises.
    In 16 bits the product is PyTorch's own under every backend.
    """
    check_tensor("x", x, ("B", "H", "W", "I"))
    batch, height, width, channels = x.shape
    per_sample = isinstance(weight, Tensor) and weight.dim() == 3
    check_tensor(
        "weight", weight, (batch, "O", channels) if per_sample else ("O", channels), x.device
    )
    if bias is not None:
        check_tensor("bias", bias, (weight.shape[-2],), x.device)
    shape, dtype = (
        Shape(batch, height, width, channels, weight.shape[-2], per_sample),
        compute_dtype(x),
    )
    x, weight, bias = x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    if (
        dtype.itemsize > 2
        and backends.choose(POINTWISE, shape, (x, weight, bias), dtype, backend) != REFERENCE
    ):
        return PointwiseFunction.apply(x, weight, bias)
    with autocast_off(x.device):
        return pointwise_reference(x, weight, bias)
