"""A ConvNeXt block that saves half the activations of timm's, over timm's own weights."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn

from hmstunet_kernels import Backend, backend_for, depthwise_conv_norm

from .pointwise import pointwise
from .recompute import recompute


class LeanBlock(nn.Module):
    """Saves six activations of the block's width, where timm's block saves twelve.

    LayerNorm and GELU are computed again in the backward, and the layer scale is folded into the
    last linear layer. With `checkpointing` only the input is saved.
    """

    def __init__(self, block: Any, backend: Backend, checkpointing: bool) -> None:
        super().__init__()
        self.gamma = block.gamma
        self.conv_dw = block.conv_dw
        self.norm = block.norm
        self.mlp = block.mlp
        self.backend = backend
        self.checkpointing = checkpointing

    @staticmethod
    def can_replace(block: Any) -> bool:
        return (
            type(block) is ConvNeXtBlock
            and type(block.mlp) is Mlp  # ConvNeXt V2 has a normalisation inside.
            and isinstance(block.norm, nn.LayerNorm)
            and isinstance(block.shortcut, nn.Identity)
            and isinstance(block.drop_path, nn.Identity)
            and block.conv_dw.dilation == (1, 1)
            and block.conv_dw.bias is not None
            and block.gamma is not None
        )

    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the sum of the residuals stays in the parameters' dtype, as in timm.
        x = x.permute(0, 2, 3, 1).to(self.gamma.dtype)
        residual = recompute(self._residual, x) if self.checkpointing else self._residual(x)
        return (x + residual).permute(0, 3, 1, 2)

    def _residual(self, x: Tensor) -> Tensor:
        conv, norm = self.conv_dw, self.norm
        backend = backend_for("depthwise", self.backend, x.device)
        if backend == "reference":
            hidden = self._lean(
                self._norm_and_expand, conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            )
        else:
            parameters = (conv.weight, conv.bias, norm.weight, norm.bias)
            hidden = self._expand(
                depthwise_conv_norm(x, *parameters, eps=norm.eps, backend=backend)
            )
        return self._lean(self._activate_and_project, hidden)

    def _lean(self, function: Any, x: Tensor) -> Tensor:
        # Inside a checkpoint nothing outlives the block, so there is nothing more to gain.
        return function(x) if self.checkpointing else recompute(function, x)

    def _norm_and_expand(self, x: Tensor) -> Tensor:
        weight, bias = self.norm.weight.to(x.dtype), self.norm.bias.to(x.dtype)
        # CUDA's autocast would copy x to fp32 and back; the kernel accumulates in fp32 anyway.
        with torch.autocast("cuda", enabled=False):
            x = F.layer_norm(x, weight.shape, weight, bias, self.norm.eps)
        return self._expand(x)

    def _expand(self, x: Tensor) -> Tensor:
        return pointwise(x, self.mlp.fc1.weight.flatten(1), self.mlp.fc1.bias)

    def _activate_and_project(self, hidden: Tensor) -> Tensor:
        fc2 = self.mlp.fc2
        weight = fc2.weight.flatten(1) * self.gamma[:, None]
        return pointwise(self.mlp.act(hidden), weight, fc2.bias * self.gamma)


def make_lean(module: nn.Module, backend: Backend, checkpointing: bool) -> bool:
    """Replace the ConvNeXt blocks under `module`, and say whether there were any."""
    found = False
    for name, child in module.named_children():
        if LeanBlock.can_replace(child):
            setattr(module, name, LeanBlock(child, backend, checkpointing))
            found = True
        else:
            found |= make_lean(child, backend, checkpointing)
    return found
