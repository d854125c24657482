"""Launches the C++ attention kernels of csrc/attention_cpu.cpp."""

import torch
from torch import Tensor

from .. import native
from .problem import Rows, Window


def forward(q: Rows, k: Rows, v: Rows, out: Tensor, window: Window) -> None:
    sources = [_readable(x) for x in (q, k, v)]
    result = Rows(out, out.shape[3] * out.shape[4])
    target = _writable(result)
    native.extension().attention_forward_cpu(
        _problem(target.tensor, window), *map(_pointer, (*sources, target))
    )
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
    sources = [_readable(x) for x in (q, k, v, grad_out)]
    results = (grad_q, grad_k, grad_v)
    targets = [x and _writable(x) for x in results]
    problem = _problem(sources[0].tensor, window)
    workspace = None
    if grad_k or grad_v:
        size = native.extension().attention_workspace(problem)
        workspace = q.tensor.new_empty(size, dtype=torch.float32)
    pointers = [_pointer(x) for x in (*sources, *targets)]
    native.extension().attention_backward_cpu(problem, pointers, native.address(workspace))
    for target, result in zip(targets, results, strict=True):
        if target and result:
            _deliver(target, result)


def _problem(x: Tensor, window: Window) -> object:
    return native.extension().AttentionProblem(
        *x.shape, *window, native.DTYPE_CODES[x.dtype], torch.get_num_threads()
    )


def _pointer(x: Rows | None) -> tuple[int, int]:
    return (x.tensor.data_ptr(), x.pitch) if x else (0, 0)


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
