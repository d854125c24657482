"""Launches the C++ linear layer of csrc/pointwise/. Every tensor is fp32."""

from typing import Any

import torch
from torch import Tensor

from .. import native


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, *, turned: bool = False) -> Tensor:
    """`x @ weight.mT + bias`, or if `turned`, `x @ weight`."""
    out = x.new_empty((*x.shape[:3], weight.shape[-1 if turned else -2]))
    operands = {"weight": weight.contiguous(), "bias": bias if bias is None else bias.contiguous()}
    native.call("pointwise_forward", **_problem(x, weight, out), **operands, turned=turned, out=out)
    return out


def weight_gradients(grad_out: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Of the weight and of the bias."""
    grads = {"grad_weight": x.new_empty(weight.shape), "grad_bias": x.new_empty(weight.shape[:-1])}
    native.call(
        "pointwise_backward",
        **_problem(x, weight, grad_out),
        grad_out=grad_out.contiguous(),
        **grads,
    )
    grad_weight, grad_bias = grads.values()
    return grad_weight, grad_bias.sum(0) if weight.dim() == 3 else grad_bias


def _problem(x: Tensor, weight: Tensor, out: Tensor) -> dict[str, Any]:
    batch, height, width, channels = x.shape
    samples = batch if weight.dim() == 3 else 1
    return {
        "samples": samples,
        "pixels": batch * height * width // samples,
        "in_channels": channels,
        "out_channels": out.shape[3],
        "threads": torch.get_num_threads(),
        "x": x.contiguous(),
    }
