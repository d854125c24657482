"""The multi-scale vision transformer block (section 3.2 of the paper)."""

from torch import Tensor, nn

from hmstunet_kernels import Backend, DilatedAttention, backend_for
from hmstunet_kernels.pointwise.op import pointwise

HEADS = 12
DILATIONS = (1, 2, 3)
DEPTH = 2


class MSViT(nn.Module):
    """Eq. 1-3: twice dilated attention, then 1 x 1 to C/2, BatchNorm and ReLU."""

    def __init__(self, channels: int, backend: Backend) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                _Attention(channels, HEADS, dilations=DILATIONS, backend=backend)
                for _ in range(DEPTH)
            )
        )
        self.reduce = nn.Sequential(
            nn.Conv2d(channels, channels // 2, 1, bias=False),
            nn.BatchNorm2d(channels // 2),
            nn.ReLU(inplace=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(self.layers(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


class _Attention(DilatedAttention):
    """With its linear layers on our kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(self.proj, self.attend(self._linear(self.qkv, x)))

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        backend = backend_for("pointwise", self.backend, x.device)
        return pointwise(x, layer.weight, layer.bias, backend=backend)
