"""Trading a little arithmetic for memory: run a function again instead of saving its insides."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recompute(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, saving only `x` for the backward. The function must draw no random numbers.

    The second run stops once the last saved tensor is rebuilt, and a matmul saves its inputs
    before it runs. So a function that ends in a linear layer never repeats that layer.
    """
    if not torch.is_grad_enabled():
        return function(x)
    if torch.compiler.is_compiling() or not isinstance(function, nn.Module):
        return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)
    return checkpoint(
        function,
        x,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (contextlib.nullcontext(), _FrozenStatistics(function)),
    )


class _FrozenStatistics(contextlib.AbstractContextManager[None]):
    """Keeps a module's second run from counting its batch again in BatchNorm's statistics."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def _norms(self) -> Iterator[nn.BatchNorm2d]:
        return (m for m in self.module.modules() if isinstance(m, nn.BatchNorm2d))

    def __enter__(self) -> None:
        self.saved = [(norm, norm.momentum, norm.num_batches_tracked) for norm in self._norms()]
        for norm in self._norms():
            norm.momentum, norm.num_batches_tracked = 0.0, None

    def __exit__(self, *_: object) -> None:
        for norm, momentum, batches in self.saved:
            norm.momentum, norm.num_batches_tracked = momentum, batches
