"""Registration of the kernels as PyTorch operators, under `torch.ops.hmstunet`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

# `torch.library.custom_op` would add 20 microseconds to each call, where this adds 3.
_LIBRARY = torch.library.Library("hmstunet", "DEF")


def register[Kernel: Callable[..., Any]](
    name: str, *, fake: Callable[..., Any]
) -> Callable[[Kernel], Kernel]:
    """Make a function an operator that tracers treat as opaque. `fake` allocates its outputs.

    The operator has no derivative formula, so differentiating through it raises. An
    `autograd.Function` outside pairs a forward operator with a backward one.
    """
    refusal = f"hmstunet::{name} has no derivative; use backend='reference' for higher derivatives"

    def decorate(kernel: Kernel) -> Kernel:
        def guarded(*arguments: Any) -> Any:
            if torch.is_grad_enabled() and any(_needing_gradients(arguments)):
                raise RuntimeError(refusal)
            return kernel(*arguments)

        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()))
        _LIBRARY.impl(name, guarded, "CompositeExplicitAutograd")
        torch.library.register_fake(f"hmstunet::{name}", fake, lib=_LIBRARY)
        operator = getattr(torch.ops.hmstunet, name).default

        def call(*arguments: Any) -> Any:
            if torch.is_grad_enabled() and any(_needing_gradients(arguments)):
                # A backward with create_graph=True. Only a second backward is an error.
                sources = [x for x in _tensors(arguments) if x.requires_grad]
                return list(_Refusing.apply(refusal, lambda: operator(*arguments), *sources))
            return operator(*arguments)

        return cast(Kernel, call)

    return decorate


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, refusal: str, run: Callable[[], list[Tensor]], *_: Tensor) -> Any:
        ctx.refusal = refusal
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(ctx.refusal)


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        for value in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(value, Tensor):
                yield value


def _needing_gradients(arguments: Sequence[Any]) -> list[bool]:
    return [x.requires_grad for x in _tensors(arguments)]


# A backward operator takes (grad_out, inputs, needs, ...), and returns the gradients of only those
# inputs that `needs` marks.


def new_gradients(
    grad_out: Tensor, inputs: Sequence[Any], needs: Sequence[bool], *_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(inputs, needs, strict=True) if need]


def delivered(
    grads: Sequence[Tensor | None], inputs: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor]:
    """The gradients that are needed, each as `new_gradients` would have made it."""
    wanted = []
    for grad, x, need in zip(grads, inputs, needs, strict=True):
        if need:
            assert grad is not None and x is not None
            whole = grad.untyped_storage().nbytes() == grad.nbytes  # Outputs may not share memory.
            grad = grad.to(x.dtype, copy=not whole).contiguous()
            wanted.append(grad.view(-1).view(x.shape))
    return wanted


def spread(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """One entry per input, with None where it needs no gradient."""
    unclaimed = iter(grads)
    return [next(unclaimed) if need else None for need in needs]
