"""Registration of the kernels as PyTorch operators, under `torch.ops.hmstunet`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def register(name: str, *, fake: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Make a function an operator that tracers treat as opaque. `fake` allocates its outputs.

    The operator has no derivative formula, so differentiating through it raises. An
    `autograd.Function` outside pairs a forward operator with a backward one.
    """

    def decorate(kernel: Kernel) -> Kernel:
        torch.library.custom_op(f"hmstunet::{name}", kernel, mutates_args=()).register_fake(fake)
        return cast(Kernel, getattr(torch.ops.hmstunet, name).default)

    return decorate


# A backward operator takes (grad_out, inputs, needs, ...), and returns the gradients of only those
# inputs that `needs` marks.


def new_gradients(
    grad_out: Tensor, inputs: Sequence[Any], needs: Sequence[bool], *_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(inputs, needs, strict=True) if need]


def spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """One entry per input, with None where it needs no gradient."""
    unclaimed = iter(grads)
    return [next(unclaimed) if need else None for need in needs]
