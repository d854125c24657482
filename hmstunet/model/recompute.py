"""Trading a little arithmetic for memory: run a module again instead of saving its insides."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recompute(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, saving only `x` for the backward. The module must draw no random numbers."""
    if not torch.is_grad_enabled():
        return module(x)
    if torch.compiler.is_compiling():
        return checkpoint(module, x, use_reentrant=False, preserve_rng_state=False)
    return checkpoint(
        module,
        x,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (contextlib.nullcontext(), _FrozenStatistics(module)),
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
