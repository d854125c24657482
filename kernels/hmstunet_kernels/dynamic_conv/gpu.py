"""Launches the CUDA aggregation kernels of csrc/aggregate.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import native
from ..checks import dense

MAX_KERNELS = 8

Gates = Sequence[Tensor | None]
"""The kernel, spatial, input and output gates, in that order."""


def forward(weight: Tensor, gates: Gates, out: Tensor) -> None:
    weight, gates = dense(weight), _contiguous(gates)
    problem = _problem(weight, gates, out)
    native.extension().aggregate_forward(problem, out.data_ptr(), native.queue(out.device))


def backward(
    grad_out: Tensor, weight: Tensor, gates: Gates, grad_weight: Tensor | None, grad_gates: Gates
) -> None:
    grad_out, weight, gates = dense(grad_out), dense(weight), _contiguous(gates)
    problem = _problem(weight, gates, grad_out)
    workspace = None
    if any(grad is not None for grad in grad_gates):
        size = native.extension().aggregate_workspace(problem)
        workspace = weight.new_empty(size, dtype=torch.float32)
    native.extension().aggregate_backward(
        problem,
        grad_out.data_ptr(),
        [native.address(grad) for grad in (grad_weight, *grad_gates)],
        native.address(workspace),
        native.queue(weight.device),
    )


def _contiguous(gates: Gates) -> Gates:
    return [None if gate is None else gate.contiguous() for gate in gates]


def _problem(weight: Tensor, gates: Gates, out: Tensor) -> object:
    kernels, out_channels, in_channels, size, _ = weight.shape
    typed = [
        (0, 0) if x is None else (x.data_ptr(), native.DTYPE_CODES[x.dtype])
        for x in (weight, *gates)
    ]
    sizes = (out.shape[0], kernels, out_channels, in_channels, size * size)
    return native.extension().AggregateProblem(*sizes, typed, native.DTYPE_CODES[out.dtype])
