"""The strongest alternatives in plain PyTorch."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.published import dense_sinkhorn
from hmstunet import DMCountLoss
from hmstunet_kernels.sinkhorn.reference import iterate, sinkhorn_reference
from hmstunet_kernels.timing import interleaved

PRODUCT_FLOPS = 2 * 4096 * 1024 * 1024
Solver = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_UNROLLED = 5  # Compiling all 100 iterations as one graph takes many minutes.


def compiled(function: Callable[..., Any], *, inference: bool = False) -> Any:
    """One whole graph for one shape. Callers reset Dynamo first, or it would fall back to eager.

    Without the forced layout, a GPU's backward copies both operands of each depthwise convolution.
    For `inference` the weights are constants, which Inductor folds and packs.
    """
    options: dict[str, Any] = {"force_layout_optimization": True}
    graph = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    return torch._inductor.config.patch(freezing=True)(graph) if inference else graph


@functools.cache
def product_rates(device: torch.device) -> dict[str, float]:
    """FLOP/s on 4096 x 1024 x 1024, as a matrix product and as a 1 x 1 convolution."""
    times = interleaved(product_calls(device), device, seconds=0.5)
    return {name: PRODUCT_FLOPS / statistics.median(rounds) for name, rounds in times.items()}


def product_calls(device: torch.device) -> dict[str, Callable[[], Tensor]]:
    a, w = torch.randn(4096, 1024, device=device), torch.randn(1024, 1024, device=device)
    planes, kernels = a.view(1, 64, 64, 1024).permute(0, 3, 1, 2), w[..., None, None]
    calls = {"matmul": lambda: a @ w, "convolution": lambda: F.conv2d(planes, kernels)}
    for call in calls.values():
        call()
    return calls


def prefers_convolutions(device: torch.device) -> bool:
    """Whether linear layers are faster as 1 x 1 convolutions, as they are where MKL is slow."""
    rates = product_rates(device)
    return device.type == "cpu" and rates["convolution"] > 1.1 * rates["matmul"]


def flex(height: int, width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """FlexAttention on qkv [B, H, W, 3, 12, d]. It gives `border="mask"`."""

    def in_window(_batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        r = head // 4 + 1
        dy, dx = (key // width - query // width).abs(), (key % width - query % width).abs()
        return ((dy == 0) | (dy == r)) & ((dx == 0) | (dx == r))

    pixels = height * width
    # Compiled, the mask is built without its 12 * pixels**2 entries ever being stored.
    mask = torch.compile(create_block_mask)(in_window, None, 12, pixels, pixels, device)

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.flatten(1, 2).permute(2, 0, 3, 1, 4)
        out: Any = flex_attention(q.contiguous(), k.contiguous(), v.contiguous(), block_mask=mask)
        return out.transpose(1, 2).unflatten(1, (height, width))

    return compiled(attend)


def _iterate_several(u: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(_UNROLLED):
        u, v = iterate(u, *operands)
    return u, v


def solver(rival: str, longest: int) -> Solver:
    """A rival's Sinkhorn. The batched ones are told the most points that an image has."""
    if rival == "published":
        return dense_sinkhorn
    iterations, step = 100, iterate
    if rival == "compiled":
        iterations, step = 100 // _UNROLLED, compiled(_iterate_several)
    return functools.partial(
        sinkhorn_reference, stride=8, reg=10.0, iterations=iterations, longest=longest, step=step
    )


class RivalLoss(DMCountLoss):
    """The loss around another Sinkhorn."""

    def __init__(self, solver: Solver) -> None:
        super().__init__()
        self.solver = solver

    def solve(self, density: Tensor, points: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.solver(density.detach(), points, offsets)
