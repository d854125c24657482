"""Launches the C++ attention kernels of csrc/attention/."""

from typing import Any

import torch
from torch import Tensor

from .. import native
from .problem import Rows, Window


def forward(q: Rows, k: Rows, v: Rows, out: Tensor, window: Window) -> None:
    result = Rows(out, out.shape[3] * out.shape[4])
    target = _writable(result)
    maps = _fields(q=_readable(q), k=_readable(k), v=_readable(v), out=target)
    native.call("attention_forward", **_problem(target.tensor, window), **maps)
    _deliver(target, result)


def backward(
    q: Rows,
    k: Rows,
    v: Rows,
    grad_out: Rows,
    grad_q: Rows | None,
    grad_k: Rows | None,
    grad_v: Rows | None,
    window: Window,
) -> None:
    q, k, v, grad_out = map(_readable, (q, k, v, grad_out))
    results = (grad_q, grad_k, grad_v)
    grad_q, grad_k, grad_v = targets = [x and _writable(x) for x in results]
    problem, workspace = _problem(q.tensor, window), None
    if grad_k or grad_v:
        size = native.call("attention_workspace", **problem)
        workspace = q.tensor.new_empty(size, dtype=torch.float32)
    maps = _fields(q=q, k=k, v=v, grad_out=grad_out, grad_q=grad_q, grad_k=grad_k, grad_v=grad_v)
    native.call("attention_backward", **problem, **maps, workspace=workspace)
    for target, result in zip(targets, results, strict=True):
        if target and result:
            _deliver(target, result)


def _problem(x: Tensor, window: Window) -> dict[str, Any]:
    sizes = dict(zip(("batch", "height", "width", "heads", "head_size"), x.shape, strict=True))
    return sizes | {
        "kernel_size": window.kernel_size,
        "dilations": window.dilations,
        "scale": window.scale,
        "masked": window.masked,
        "dtype": x.dtype,
        "threads": torch.get_num_threads(),
    }


def _fields(**maps: Rows | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, rows in maps.items():
        fields[name], fields[f"{name}_pitch"] = rows or (None, 0)
    return fields


# The C++ reads and writes fp32 and bf16. Not every CPU converts fp16, so torch does that.


def _writable(x: Rows) -> Rows:
    if x.tensor.dtype != torch.float16:
        return x
    shape = x.tensor.shape
    return Rows(x.tensor.new_empty(shape, dtype=torch.float32), shape[3] * shape[4])


def _readable(x: Rows) -> Rows:
    source = _writable(x)
    _deliver(x, source)
    return source


def _deliver(source: Rows, target: Rows) -> None:
    if source is not target:
        target.tensor.copy_(source.tensor)
