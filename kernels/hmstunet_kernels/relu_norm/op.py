"""ReLU and then BatchNorm, in training: registered ops, the Function and the function."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_tensor, compute_dtype
from ..declaration import REFERENCE
from ..registry import delivered, new_gradients, register, spread
from .declaration import RELU_NORM, Shape


def _new_outputs(inputs: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    x = inputs[0]
    return x.new_empty(x.shape), x.new_empty((2, x.shape[3]), dtype=torch.float32)


@register("relu_norm_forward", fake=_new_outputs)
def relu_norm_forward(inputs: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """The output, and each channel's mean and unbiased variance."""
    out, moments = _new_outputs(inputs, eps)
    backends.launcher(__package__, out.device).run(inputs, moments, None, (out, None, None), eps)
    return out, moments


@register("relu_norm_backward", fake=new_gradients)
def relu_norm_backward(
    grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool], moments: Tensor, eps: float
) -> list[Tensor]:
    grads = new_gradients(grad_out, inputs, [True] * 3)
    backends.launcher(__package__, grad_out.device).run(inputs, moments, grad_out, grads, eps)
    return delivered(grads, inputs, needs)


class ReluNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        out, moments = relu_norm_forward(inputs, eps)
        ctx.save_for_backward(moments, *inputs)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return out, moments

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (moments, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        return None, *spread(relu_norm_backward(grad_out, inputs, needs, moments, ctx.eps), needs)


def relu_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor] | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    backend: Backend = "auto",
) -> Tensor:
    """`F.batch_norm(x.relu(), training=True)` on [B, H, W, C], in the dtype of `x` or of autocast.

    It updates `running`, the mean and the variance. The kernel gives first derivatives in reverse
    mode; any other derivative raises.
    """
    check_tensor("x", x, ("B", "H", "W", "C"))
    shape, dtype = Shape(*x.shape), compute_dtype(x)
    check_tensor("weight", weight, (shape.channels,), x.device)
    check_tensor("bias", bias, (shape.channels,), x.device)
    x = x.to(dtype)
    if backends.choose(RELU_NORM, shape, (x, weight, bias), dtype, backend) == REFERENCE:
        mean, variance = running or (None, None)
        with autocast_off(x.device):
            planes = x.permute(0, 3, 1, 2).relu()
            return F.batch_norm(planes, mean, variance, weight, bias, True, momentum, eps).permute(
                0, 2, 3, 1
            )
    out, moments = ReluNormFunction.apply(eps, x, weight, bias)
    for average, value in zip(running or (), moments.unbind(), strict=False):
        average.lerp_(value.to(average.dtype), momentum)
    return out
