"""Turns a function and its inputs into the call that is timed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import DEVICE

Call = Callable[[], Sequence[Tensor]]


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def call_of(
    function: Callable[..., Tensor], inputs: Sequence[Any], grad_out: Tensor, passes: str
) -> Call:
    """Gives the output and, for "both" passes, each input's gradient."""
    if passes == "forward":
        return torch.no_grad()(lambda: [function(*inputs)])
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]

    def both() -> list[Tensor]:
        out = function(*leaves)
        wanted = [x for x in leaves if x is not None]
        return [out.detach(), *torch.autograd.grad(out, wanted, grad_out.view_as(out))]

    return both


def assert_same(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Catches a rival that computes something else, which is off by about 1."""
    for ours, theirs in zip(actual, expected, strict=True):
        error = torch.dist(ours.reshape(theirs.shape).float(), theirs.float())
        assert error <= tolerance * theirs.float().norm(), f"off by {error / theirs.norm():.2g}"


def tolerance_of(dtype: torch.dtype) -> float:
    return 1e-3 if dtype == torch.float32 else 5e-2
