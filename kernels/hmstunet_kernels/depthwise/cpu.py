"""Launches the C++ depthwise kernels of csrc/depthwise/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from .table import as_table


def forward(x: Tensor, parameters: Sequence[Tensor], out: Tensor, eps: float) -> None:
    x, table = _readable(x), as_table(*parameters)
    target = out if out.dtype == x.dtype else torch.empty_like(x)
    native.call(
        "depthwise_forward", **_problem(x, parameters[0], eps), table=table, x=x, out=target
    )
    if target is not out:
        out.copy_(target)


def backward(
    grad_out: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    eps: float,
) -> None:
    """Fills `grads`, which are for x and then the parameters, wherever they are not None."""
    grad_x, grad_weight, *grad_vectors = grads
    x, grad_out, table = _readable(x), _readable(grad_out), as_table(*parameters)
    problem = _problem(x, parameters[0], eps)
    grad_z = target = None
    if grad_x is not None:
        grad_z = torch.empty_like(x)
        target = grad_x if grad_x.dtype == x.dtype else torch.empty_like(x)
    partials = table.new_zeros((native.call("depthwise_parts", **problem), *table.shape))
    native.call(
        "depthwise_backward",
        **problem,
        table=table,
        x=x,
        grad_out=grad_out,
        grad_z=grad_z,
        grad_x=target,
        partials=partials,
        weight_grad=grad_weight is not None,
    )
    total = partials.sum(0)
    results = (target, total[:-3].T.reshape(parameters[0].shape), *total[-3:])
    for grad, result in zip((grad_x, grad_weight, *grad_vectors), results, strict=True):
        if grad is not None and result is not None and grad is not result:
            grad.copy_(result)


def _problem(x: Tensor, weight: Tensor, eps: float) -> dict[str, Any]:
    sizes = dict(zip(("batch", "height", "width", "channels"), x.shape, strict=True))
    settings = {"eps": eps, "dtype": x.dtype, "threads": torch.get_num_threads()}
    return sizes | settings | {"kernel_size": weight.shape[3]}


def _readable(x: Tensor) -> Tensor:
    """The C++ reads and writes fp32 and bf16. Not every CPU converts fp16, so torch does that."""
    return (x.float() if x.dtype == torch.float16 else x).contiguous()
