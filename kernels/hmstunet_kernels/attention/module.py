"""Dilated window attention as a layer."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..backend import Backend, check_backend
from ..checks import check_count, check_tensor
from ..ops import backend_for
from .op import Border, check_options, dilated_attention_packed


class DilatedAttention(nn.Module):
    """A linear layer to q, k and v, `dilated_attention`, and a linear layer (eq. 1-2).

    Maps [B, H, W, dim] to the same shape. The rows of `qkv` are ordered (q/k/v, head, d).
    """

    def __init__(
        self,
        dim: int,
        heads: int = 12,
        *,
        kernel_size: int = 3,
        dilations: Sequence[int] = (1, 2, 3),
        border: Border = "zeros",
        qkv_bias: bool = True,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("heads", heads)
        check_options(heads, kernel_size, dilations, border)
        check_backend(backend)
        if dim % heads:
            raise ValueError(f"dim {dim} cannot be split over {heads} heads")
        self.heads = heads
        self.kernel_size = kernel_size
        self.dilations = tuple(dilations)
        self.border = border
        self.backend = backend
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)

    def attend(self, qkv: Tensor) -> Tensor:
        """The part between the two linear layers: [B, H, W, 3 * dim] to [B, H, W, dim]."""
        return dilated_attention_packed(
            qkv.unflatten(3, (3, self.heads, self.proj.in_features // self.heads)),
            kernel_size=self.kernel_size,
            dilations=self.dilations,
            border=self.border,
            backend=backend_for("attention", self.backend, qkv.device),
        ).flatten(3)

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("B", "H", "W", self.qkv.in_features))
        return self.proj(self.attend(self.qkv(x)))

    def extra_repr(self) -> str:
        return (
            f"heads={self.heads}, kernel_size={self.kernel_size}, dilations={self.dilations}, "
            f"border={self.border!r}, backend={self.backend!r}"
        )
