"""LayerNorm over a map's channels, straight into the dtype that the next layer takes.

Under autocast PyTorch's copies its input to fp32 and saves that, and each reader of its output
copies that back to 16 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_real, check_tensor, compute_dtype, is_training
from ..choices import run_reference
from ..declaration import REFERENCE
from ..registry import delivered, register, spread
from .declaration import LAYER_NORM, Shape


def _new_outputs(
    inputs: Sequence[Tensor], eps: float, dtype: torch.dtype, save: bool
) -> list[Tensor]:
    x = inputs[0]
    out = x.new_empty(x.shape, dtype=dtype)
    return (
        [out, torch.empty_like(out), x.new_empty(x.shape[:3], dtype=torch.float32)]
        if save
        else [out]
    )


@register("layer_norm_forward", fake=_new_outputs)
def layer_norm_forward(
    inputs: Sequence[Tensor], eps: float, dtype: torch.dtype, save: bool
) -> list[Tensor]:
    """The output and, with `save`, the normalised pixels and the factors that normalised them."""
    out, *saved = _new_outputs(inputs, eps, dtype, save)
    if out.numel():
        normalised, rstd = saved or (None, None)
        launcher = backends.launcher(__package__, out.device)
        launcher.forward(*inputs, eps, out=out, normalised=normalised, rstd=rstd)
    return [out, *saved]


def _new_gradients(
    grad_out: Tensor, saved: Sequence[Tensor], x_dtype: torch.dtype, needs: Sequence[bool]
) -> list[Tensor]:
    gain = saved[2]
    grads = [
        grad_out.new_empty(grad_out.shape, dtype=x_dtype),
        *(gain.new_empty(gain.shape) for _ in range(2)),
    ]
    return [grad for grad, need in zip(grads, needs, strict=True) if need]


@register("layer_norm_backward", fake=_new_gradients)
def layer_norm_backward(
    grad_out: Tensor, saved: Sequence[Tensor], x_dtype: torch.dtype, needs: Sequence[bool]
) -> list[Tensor]:
    """`saved` holds the normalised pixels, their factors and the gain."""
    if not grad_out.numel():
        return [grad.zero_() for grad in _new_gradients(grad_out, saved, x_dtype, needs)]
    grad_x, gain = grad_out.new_empty(grad_out.shape, dtype=x_dtype), saved[2]
    sums = backends.launcher(__package__, grad_out.device).backward(grad_out, *saved, grad_z=grad_x)
    return delivered([grad_x, *sums[1:]], [grad_x, gain, gain], needs)


class LayerNormFunction(torch.autograd.Function):
    """Saves the normalised pixels, in the output's dtype."""

    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Any, ...], x: Tensor, gain: Tensor, shift: Tensor
    ) -> Tensor:
        out, *saved = layer_norm_forward([x, gain, shift], *settings)
        ctx.save_for_backward(*saved, gain)
        ctx.x_dtype = x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        grads = layer_norm_backward(grad_out, ctx.saved_tensors, ctx.x_dtype, needs)
        return None, *spread(grads, needs)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-6, backend: Backend = "auto"
) -> Tensor:
    """LayerNorm over the channels of `x` [B, H, W, C], in the dtype of `x` or of autocast.

    The kernels give first derivatives in reverse mode; any other derivative raises.
    """
    check_tensor("x", x, ("B", "H", "W", "C"))
    shape, dtype = Shape(*x.shape), compute_dtype(x)
    check_tensor("weight", weight, (shape.channels,), x.device)
    check_tensor("bias", bias, (shape.channels,), x.device)
    check_real("eps", eps, above=0)

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with autocast_off(x.device):
            x, weight, bias = (tensor.to(dtype) for tensor in (x, weight, bias))
            return F.layer_norm(x, weight.shape, weight, bias, eps)

    inputs = [x, weight, bias]
    if backends.choose(LAYER_NORM, shape, inputs, dtype, backend) == REFERENCE:
        return run_reference(reference, *inputs)
    return LayerNormFunction.apply((eps, dtype, is_training(inputs)), *inputs)
