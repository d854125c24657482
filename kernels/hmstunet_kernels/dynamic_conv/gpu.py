"""Launches the CUDA kernels of csrc/dynamic_conv/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..checks import dense
from ..registry import new_gradients, spread

GATES = ("kernel_gate", "spatial_gate", "in_gate", "out_gate")

type Gates = Sequence[Tensor | None]
"""In the order of GATES."""


def forward(weight: Tensor, gates: Gates, out: Tensor) -> None:
    native.launch("dynamic_conv_forward", out.device, **_problem(weight, gates, out), out=out)


def backward(
    grad_out: Tensor, weight: Tensor, gates: Gates, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of the weight and the gates that are needed."""
    grad_weight, *grad_gates = spread(new_gradients(grad_out, (weight, *gates), needs), needs)
    problem, workspace = _problem(weight, gates, grad_out), None
    if any(grad is not None for grad in grad_gates):
        size = native.call("dynamic_conv_workspace", **problem)
        workspace = weight.new_empty(size, dtype=torch.float32)
    native.launch(
        "dynamic_conv_backward",
        weight.device,
        **problem,
        grad_out=dense(grad_out),
        grad_weight=grad_weight,
        **{f"grad_{name}": grad for name, grad in zip(GATES, grad_gates, strict=True)},
        workspace=workspace,
    )
    return [grad_weight, *grad_gates]


def _problem(weight: Tensor, gates: Gates, out: Tensor) -> dict[str, Any]:
    kernels, out_channels, in_channels, size, _ = weight.shape
    fields = {
        "batch": out.shape[0],
        "kernels": kernels,
        "out_channels": out_channels,
        "in_channels": in_channels,
        "taps": size * size,
        "weight": dense(weight),
        "weight_dtype": weight.dtype,
        "out_dtype": out.dtype,
    }
    for name, gate in zip(GATES, gates, strict=True):
        fields[name] = None if gate is None else gate.contiguous()
        fields[f"{name}_dtype"] = None if gate is None else gate.dtype
    return fields
