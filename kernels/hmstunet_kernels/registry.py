"""Registration of the kernels as PyTorch operators, under `torch.ops.hmstunet`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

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
