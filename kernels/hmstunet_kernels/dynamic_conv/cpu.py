"""Launches the C++ kernel of csrc/dynamic_conv/, which reads and writes fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..checks import as_fp32

_GRADIENTS = ("grad_weight", "grad_kernel_gate", "grad_column_gate", "grad_row_gate")


def forward(weight: Tensor, gates: Sequence[Any], out: Tensor) -> None:
    target = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    native.call(
        "dynamic_conv_cpu", **_problem(weight, *gates), out=target, **dict.fromkeys(_GRADIENTS)
    )
    if target is not out:
        out.copy_(target)


def backward(
    grad_out: Tensor, weight: Tensor, gates: Sequence[Any], _: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of the weight and the gates, in any dtype."""
    problem, (kernel_gate, spatial_gate, in_gate, out_gate) = _problem(weight, *gates), gates
    shapes = (
        weight.shape,
        (problem["rows"], *kernel_gate.shape),
        problem["column_gate"].shape,
        out_gate.shape,
    )
    grads = [weight.new_empty(shape, dtype=torch.float32) for shape in shapes]
    native.call(
        "dynamic_conv_cpu",
        **problem,
        out=as_fp32(grad_out),
        **dict(zip(_GRADIENTS, grads, strict=True)),
    )
    grad_weight, by_row, grad_columns, grad_out_gate = grads
    if spatial_gate is None:
        grad_spatial, grad_in = None, grad_columns.sum(2)
    else:
        grad_spatial = (grad_columns * in_gate[:, :, None]).sum(1)
        grad_in = (grad_columns * spatial_gate.flatten(1)[:, None]).sum(2)
    return [grad_weight, by_row.sum(0), grad_spatial, grad_in, grad_out_gate]


def _problem(
    weight: Tensor,
    kernel_gate: Tensor,
    spatial_gate: Tensor | None,
    in_gate: Tensor,
    out_gate: Tensor,
) -> dict[str, Any]:
    kernels, out_channels, in_channels, size, _ = weight.shape
    columns = in_gate.float()[:, :, None].expand(-1, -1, size * size)
    if spatial_gate is not None:
        columns = columns * spatial_gate.flatten(1)[:, None]
    return {
        "batch": kernel_gate.shape[0],
        "kernels": kernels,
        "rows": out_channels,
        "columns": in_channels * size * size,
        "threads": torch.get_num_threads(),
        "weight": as_fp32(weight),
        "kernel_gate": as_fp32(kernel_gate),
        "column_gate": as_fp32(columns),
        "row_gate": as_fp32(out_gate),
    }
