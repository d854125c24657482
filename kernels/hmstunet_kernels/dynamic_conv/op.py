"""Dynamic convolution: registered ops, the autograd Function and the public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import (
    autocast_off,
    check_count,
    check_tensor,
    check_window,
    compute_dtype,
)
from ..choices import run_reference
from ..declaration import REFERENCE
from ..ops import backend_for
from ..pointwise.op import pointwise
from ..registry import delivered, new_gradients, register, spread
from .declaration import DYNAMIC_CONV, Shape
from .reference import aggregate_reference, convolve_per_sample


def _new_output(inputs: Sequence[Any], dtype: torch.dtype) -> Tensor:
    weight, kernel_gate = inputs[:2]
    return weight.new_empty((kernel_gate.shape[0], *weight.shape[1:]), dtype=dtype)


@register("dynamic_conv_forward", fake=_new_output)
def dynamic_conv_forward(inputs: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
    """`inputs` holds the weight and the four gates."""
    weight, *gates = inputs
    assert weight is not None
    out = _new_output(inputs, dtype)
    if out.numel():
        backends.launcher(__package__, out.device).forward(weight, gates, out)
    return out


@register("dynamic_conv_backward", fake=new_gradients)
def dynamic_conv_backward(
    grad_out: Tensor, inputs: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor]:
    weight, *gates = inputs
    assert weight is not None
    if not grad_out.numel():
        return [grad.zero_() for grad in new_gradients(grad_out, inputs, needs)]
    launcher = backends.launcher(__package__, grad_out.device)
    return delivered(launcher.backward(grad_out, weight, gates, needs), inputs, needs)


class DynamicConvFunction(torch.autograd.Function):
    """Saves its inputs alone: the backward mixes the kernels again, in registers."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        return dynamic_conv_forward(inputs, dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *spread(dynamic_conv_backward(grad_out, ctx.saved_tensors, needs), needs)


def aggregate_kernels(
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Mix n convolution kernels into one for each sample (eq. 8).

    `out[b,o,i,y,x] = out_gate[b,o] * in_gate[b,i] * spatial_gate[b,y,x]
    * sum(kernel_gate[b,n] * weight[n,o,i,y,x] over n)`. The gates may differ from the weight in
    dtype. The fused kernel gives first derivatives in reverse mode; any other derivative raises.

    Args:
        weight: [n, O, I, k, k].
        kernel_gate: [B, n].
        spatial_gate: [B, k, k], or None for ones.
        in_gate: [B, I].
        out_gate: [B, O].
        backend: "auto", "fused" or "reference".

    Returns:
        [B, O, I, k, k], in the dtype of `weight` or of autocast.
    """
    _check_weight(weight)
    kernels, out_channels, in_channels, size, _ = weight.shape
    device = weight.device
    check_tensor("kernel_gate", kernel_gate, ("B", kernels), device)
    batch = kernel_gate.shape[0]
    if spatial_gate is not None:
        check_tensor("spatial_gate", spatial_gate, (batch, size, size), device)
    check_tensor("in_gate", in_gate, (batch, in_channels), device)
    check_tensor("out_gate", out_gate, (batch, out_channels), device)

    gates = (kernel_gate, spatial_gate, in_gate, out_gate)
    dtype = compute_dtype(weight)
    any_double = any(x is not None and x.dtype == torch.float64 for x in (weight, *gates))
    wide = torch.float64 if any_double else torch.float32
    shape = Shape(batch, kernels, out_channels, in_channels, size)
    judged_as = torch.float64 if any_double else dtype
    if backends.choose(DYNAMIC_CONV, shape, (weight, *gates), judged_as, backend) != REFERENCE:
        # The kernel reads an fp32 weight as it is, which saves autocast's copy of it.
        source = weight if weight.dtype == dtype else weight.float()
        return DynamicConvFunction.apply(dtype, source, *gates)

    def reference(*inputs: Tensor | None) -> Tensor:
        with autocast_off(device):
            operands: list[Any] = [None if x is None else x.to(wide) for x in inputs]
            return aggregate_reference(*operands).to(dtype)

    return run_reference(reference, weight, *gates)


def dynamic_conv2d(
    x: Tensor,
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
    *,
    stride: int = 1,
    dilation: int = 1,
    backend: Backend = "auto",
) -> Tensor:
    """Convolve each sample of `x` [B, I, H, W] with its own `aggregate_kernels` (MDCA).

    Zero padding keeps the size, and there is no bias. k must be odd.

    Returns:
        [B, O, ceil(H / stride), ceil(W / stride)], in the memory format of `x`.
    """
    _check_weight(weight)
    check_window("the kernel size of weight", weight.shape[3])
    check_tensor("x", x, ("B", weight.shape[2], "H", "W"), weight.device)
    check_tensor("kernel_gate", kernel_gate, (x.shape[0], weight.shape[0]))
    check_count("stride", stride)
    check_count("dilation", dilation)
    if compute_dtype(x) != compute_dtype(weight):
        raise TypeError(f"x must be {weight.dtype} like weight, got {x.dtype}")
    kernels = aggregate_kernels(
        weight, kernel_gate, spatial_gate, in_gate, out_gate, backend=backend
    )
    if weight.shape[3] == stride == 1 and x.stride(1) == 1 and x.shape[1] > 1:  # Channels-last.
        backend = backend_for("pointwise", backend, x.device)
        rows = pointwise(x.permute(0, 2, 3, 1), kernels.flatten(2), backend=backend)
        return rows.permute(0, 3, 1, 2)
    return convolve_per_sample(x, kernels, stride, dilation)


def _check_weight(weight: Tensor) -> None:
    check_tensor("weight", weight, ("n", "O", "I", "k", "k"))
    if weight.shape[3] != weight.shape[4] or weight.numel() == 0:
        raise ValueError(f"weight must hold square, non-empty kernels, got {list(weight.shape)}")
