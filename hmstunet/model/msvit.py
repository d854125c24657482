"""The multi-scale vision transformer block (section 3.2 of the paper)."""

from torch import Tensor, nn

from hmstunet_kernels import Backend, DilatedAttention

from .pointwise import pointwise
from .recompute import recompute

HEADS = 12
DILATIONS = (1, 2, 3)
DEPTH = 2


class MSViT(nn.Module):
    """Eq. 1-3: twice dilated attention, then 1 x 1 to C/2, BatchNorm and ReLU."""

    def __init__(self, channels: int, backend: Backend) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                _LeanAttention(channels, HEADS, dilations=DILATIONS, backend=backend)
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


class _LeanAttention(DilatedAttention):
    """Does not save the attention's output, which one launch rebuilds from q, k and v."""

    def forward(self, x: Tensor) -> Tensor:
        return recompute(self._attend_and_project, pointwise(x, self.qkv.weight, self.qkv.bias))

    def _attend_and_project(self, qkv: Tensor) -> Tensor:
        return pointwise(self.attend(qkv), self.proj.weight, self.proj.bias)
