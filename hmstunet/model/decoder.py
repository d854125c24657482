"""From the three stages' features to a density map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DecoderFPN(nn.Module):
    """1 x 1 laterals, then top down: bilinear x2, add, 3 x 3, BatchNorm, ReLU."""

    def __init__(self, in_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_widths)
        self.merges = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            )
            for _ in in_widths[1:]
        )

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        x = self.laterals[-1](features[-1])
        for level in reversed(range(len(self.merges))):
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
            x = self.merges[level](self.laterals[level](features[level]) + x)
        return x


class DensityHead(nn.Module):
    """A dilated 3 x 3 and a 1 x 1, each with a ReLU. The density is fp32 under any autocast."""

    def __init__(self, in_channels: int, hidden: int = 32) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, hidden, 3, padding=2, dilation=2)
        self.out = nn.Conv2d(hidden, 1, 1)
        # A small positive start keeps the last ReLU alive.
        nn.init.normal_(self.out.weight, std=0.01)
        assert self.out.bias is not None
        nn.init.constant_(self.out.bias, 0.05)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x).relu()
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return self.out(x.to(self.out.weight.dtype)).relu()
