"""Dynamic convolution as a layer, with the small network that computes its gates."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..backend import Backend, check_backend
from ..checks import check_count, check_tensor, check_window
from ..gates.op import gate_network
from ..ops import backend_for
from .op import dynamic_conv2d


class DynamicConv2d(nn.Module):
    """A convolution whose kernel is mixed for each sample from that sample's mean (ODConv).

    Stands in for a bias-free `nn.Conv2d` that is padded to keep the size. The gate network uses
    LayerNorm, so a batch of one trains.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        *,
        stride: int = 1,
        dilation: int = 1,
        kernels: int = 4,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_count("in_channels", in_channels)
        check_count("out_channels", out_channels)
        check_window("kernel_size", kernel_size)
        check_count("stride", stride)
        check_count("dilation", dilation)
        check_count("kernels", kernels)
        check_backend(backend)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.stride = stride
        self.dilation = dilation
        self.kernels = kernels
        self.backend = backend

        taps = kernel_size**2
        # Three axes, because `Module.to(memory_format=channels_last)` fails on a 5-D parameter.
        self.weight = nn.Parameter(torch.empty(kernels, out_channels, in_channels * taps))
        nn.init.normal_(self.weight, std=math.sqrt(2 / (out_channels * taps)))
        self._gate_sizes = (kernels, *[taps] * (taps > 1), in_channels, out_channels)
        hidden = max(in_channels // 16, 16)
        self.gates = nn.Sequential(
            nn.Linear(in_channels, hidden, bias=False),
            nn.LayerNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, sum(self._gate_sizes)),
        )

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor]:
        """The weight and the four gates for `x`, as `dynamic_conv2d` takes them."""
        size, sizes, batch = self.kernel_size, self._gate_sizes, x.shape[0]
        squeeze, norm, _, expand = self.gates
        weights: list[Any] = [squeeze.weight, norm.weight, norm.bias, expand.weight, expand.bias]
        backend = backend_for("gates", self.backend, x.device)
        joined = gate_network(x.mean((2, 3)), *weights, sizes=sizes, backend=backend)
        parts = zip(joined.split([batch * n for n in sizes]), sizes, strict=True)
        kernel_gate, *spatial, in_gate, out_gate = (gate.view(batch, n) for gate, n in parts)
        return (
            self.weight.unflatten(2, (self.in_channels, size, size)),
            kernel_gate,
            spatial[0].unflatten(1, (size, size)) if spatial else None,
            in_gate,
            out_gate,
        )

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("B", self.in_channels, "H", "W"))
        backend = backend_for("dynamic_conv", self.backend, x.device)
        return dynamic_conv2d(
            x, *self.operands(x), stride=self.stride, dilation=self.dilation, backend=backend
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, dilation={self.dilation}, kernels={self.kernels}, "
            f"backend={self.backend!r}"
        )
