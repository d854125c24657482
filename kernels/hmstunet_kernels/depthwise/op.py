"""Depthwise convolution and LayerNorm: registered ops, the Function and the public function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import (
    autocast_off,
    check_real,
    check_tensor,
    check_window,
    compute_dtype,
)
from ..choices import run_reference
from ..declaration import REFERENCE
from ..registry import delivered, new_gradients, register, spread
from .declaration import DEPTHWISE, Shape
from .reference import depthwise_reference


def _new_output(inputs: Sequence[Tensor], eps: float) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)


@register("depthwise_forward", fake=_new_output)
def depthwise_forward(inputs: Sequence[Tensor], eps: float) -> Tensor:
    """`inputs` holds x and the four parameters."""
    out = _new_output(inputs, eps)
    if out.numel():
        backends.launcher(__package__, out.device).forward(inputs[0], inputs[1:], out, eps)
    return out


@register("depthwise_backward", fake=new_gradients)
def depthwise_backward(
    grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool], eps: float
) -> list[Tensor]:
    if not grad_out.numel():
        return [grad.zero_() for grad in new_gradients(grad_out, inputs, needs)]
    launcher = backends.launcher(__package__, grad_out.device)
    return delivered(launcher.backward(grad_out, inputs[0], inputs[1:], needs, eps), inputs, needs)


class DepthwiseConvNormFunction(torch.autograd.Function):
    """Saves its inputs alone: the backward convolves again."""

    @staticmethod
    def forward(ctx: Any, eps: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.eps = eps
        return depthwise_forward(inputs, eps)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *spread(depthwise_backward(grad_out, ctx.saved_tensors, needs, ctx.eps), needs)


def check_depthwise(x: Tensor, parameters: dict[str, Tensor]) -> int:
    """Check x, the weight and then the vectors, under their names. Returns the kernel's size."""
    check_tensor("x", x, ("B", "H", "W", "C"))
    channels, device = x.shape[3], x.device
    (name, weight), *vectors = parameters.items()
    check_tensor(name, weight, (channels, 1, "k", "k"), device)
    size: int = weight.shape[3]
    check_tensor(name, weight, (channels, 1, size, size))
    check_window(f"the kernel size of {name}", size)
    for name, vector in vectors:
        check_tensor(name, vector, (channels,), device)
    return size


def depthwise_conv_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    *,
    eps: float = 1e-6,
    backend: Backend = "auto",
) -> Tensor:
    """ConvNeXt's depthwise convolution, zero-padded to keep the size, then LayerNorm.

    On a GPU, "auto" takes cuDNN unless `tune` has found our kernel faster. The kernels give first
    derivatives in reverse mode; any other derivative raises.

    Args:
        x: [B, H, W, C].
        weight: [C, 1, k, k], with k odd.
        bias, norm_weight, norm_bias: [C].
        eps: Added to the variance.
        backend: "auto", "fused" or "reference".

    Returns:
        [B, H, W, C], in the dtype of `x` or of autocast.
    """
    named = {"weight": weight, "bias": bias, "norm_weight": norm_weight, "norm_bias": norm_bias}
    size, channels, device = check_depthwise(x, named), x.shape[3], x.device
    check_real("eps", eps, above=0)

    parameters, dtype = (weight, bias, norm_weight, norm_bias), compute_dtype(x)
    shape = Shape(x.shape[0], x.shape[1], x.shape[2], channels, size)
    if backends.choose(DEPTHWISE, shape, (x, *parameters), dtype, backend) != REFERENCE:
        return DepthwiseConvNormFunction.apply(eps, x.to(dtype), *parameters)

    def reference(*inputs: Tensor) -> Tensor:
        x, weight, bias, norm_weight, norm_bias = (tensor.to(dtype) for tensor in inputs)
        with autocast_off(device):
            return depthwise_reference(x, weight, bias, norm_weight, norm_bias, eps)

    return run_reference(reference, x, *parameters)
