"""The accuracy rule, which the tests, `tune`, `doctor` and the preflight all apply."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_SCALE_ERROR = 2**-8  # Half of bf16's step.


def disagreement(
    ours: Sequence[Tensor], pytorch: Sequence[Tensor], exact: Sequence[Tensor]
) -> str | None:
    """How `ours` breaks the rule, or None. `pytorch` is the reference in the same dtypes.

    Against the float64 result, each tensor's largest error is at most three times PyTorch's own,
    plus one unit in the last place. In bf16 that would let a result through that is 2% too large
    everywhere. So the part of the error that is a plain factor, which rounding hardly adds to, is
    bounded too.
    """
    for index, (a, b, truth) in enumerate(zip(ours, pytorch, exact, strict=True)):
        if a.shape != truth.shape or a.dtype != b.dtype:
            return f"result {index} is {a.dtype} {list(a.shape)}, not {b.dtype} {list(b.shape)}"
        if not truth.numel():
            continue
        info, error, own_error = torch.finfo(a.dtype), a - truth, b - truth
        unit = info.eps * max(truth.abs().max().item(), info.tiny)
        largest, allowed = error.abs().max().item(), 3 * own_error.abs().max().item() + unit
        if not largest <= allowed:
            return f"result {index} is off by {largest:.3g}, where {allowed:.3g} is allowed"
        if norm := truth.norm().item():
            factor = (error * truth).sum().item() / norm**2
            if abs(factor) > _SCALE_ERROR + (own_error.norm().item() + allowed) / norm:
                return f"result {index} is off by a factor of {1 + factor:.3f}"
    return None


def relative_error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest error in any result, as a share of that result's largest value."""
    pairs = [(a, truth) for a, truth in zip(ours, exact, strict=True) if truth.any()]
    return max((((a - b).abs().max() / b.abs().max()).item() for a, b in pairs), default=0.0)


_lock = threading.Lock()
_saved_precisions: list[list[str]] = []


@contextlib.contextmanager
def true_fp32() -> Iterator[None]:
    """Keep cuDNN and cuBLAS from rounding fp32 operands to TF32, which cuDNN does by default.

    The settings are the whole process's, so the last thread to leave restores them.
    """
    cudnn: Any = torch.backends.cudnn
    switches = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)

    def set_precisions(precisions: list[str]) -> None:
        cudnn.allow_tf32 = precisions[0] == "tf32"  # Reading it raises if it disagrees with them.
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    with _lock:
        _saved_precisions.append([switch.fp32_precision for switch in switches])
        set_precisions(["ieee"] * len(switches))
    try:
        yield
    finally:
        with _lock:
            set_precisions(_saved_precisions.pop())
