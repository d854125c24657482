"""The dynamic convolutional attention block (section 3.3 of the paper)."""

from torch import Tensor, nn

from hmstunet_kernels import Backend, DynamicConv2d

from .layers import relu_then_norm


class MDCA(nn.Module):
    """Eq. 8, then ReLU and BatchNorm."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, backend: Backend
    ) -> None:
        super().__init__()
        self.conv = DynamicConv2d(in_channels, out_channels, kernel_size, backend=backend)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return relu_then_norm(self.conv(x), self.norm, self.conv.backend)


class DCAB(nn.Module):
    """Eq. 4-7: a channel gate, four MDCA layers through a bottleneck, and a spatial gate."""

    def __init__(self, channels: int, kernel_size: int, backend: Backend) -> None:
        super().__init__()
        self.channel_gate = nn.Linear(channels, channels, bias=False)
        self.mdca1 = MDCA(channels, channels, kernel_size, backend)
        self.mdca2 = MDCA(channels, channels // 4, kernel_size, backend)
        self.mdca3 = MDCA(channels // 4, channels // 4, kernel_size, backend)
        self.mdca4 = MDCA(channels // 4, channels // 2, kernel_size, backend)
        self.spatial_gate = nn.Conv2d(1, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channel_gate(x.mean((2, 3))).relu().sigmoid()[:, :, None, None]  # eq. 4
        x = self.mdca2(self.mdca1(x) + x)  # eq. 5
        x = self.mdca4(self.mdca3(x) + x)  # eq. 6
        return x * self.spatial_gate(x.mean(1, keepdim=True)).sigmoid()  # eq. 7
