"""timm's ConvNeXt blocks as `convnext_block`, over timm's own weights and under the same keys."""

from typing import Any

from timm.layers import GELU, GELUTanh, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hmstunet_kernels import Backend, backend_for
from hmstunet_kernels.convnext_block.op import Stream, advance
from hmstunet_kernels.convnext_block.reference import Weights


class FusedBlock(nn.Module):
    """Maps [B, C, H, W] to the same shape. With `checkpointing` only the input is saved."""

    def __init__(self, block: Any, backend: Backend, checkpointing: bool) -> None:
        super().__init__()
        self.gamma = block.gamma
        self.conv_dw = block.conv_dw
        self.norm = block.norm
        self.mlp = block.mlp
        act = block.mlp.act
        self.approximate = "tanh" if type(act) is GELUTanh else getattr(act, "approximate", "none")
        self.backend = backend
        self.checkpointing = checkpointing

    @staticmethod
    def can_replace(block: Any) -> bool:
        return (
            type(block) is ConvNeXtBlock
            and type(block.mlp) is Mlp  # ConvNeXt V2 has a normalisation inside.
            and type(block.mlp.act) in (nn.GELU, GELU, GELUTanh)
            and isinstance(block.norm, nn.LayerNorm)
            and isinstance(block.shortcut, nn.Identity)
            and isinstance(block.drop_path, nn.Identity)
            and block.conv_dw.dilation == (1, 1)
            and block.conv_dw.bias is not None
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.advance(Stream(x.permute(0, 2, 3, 1)), hand_on=False).x.permute(0, 3, 1, 2)

    def advance(self, stream: Stream, *, hand_on: bool) -> Stream:
        conv, norm, fc1, fc2 = self.conv_dw, self.norm, self.mlp.fc1, self.mlp.fc2
        weights = Weights(
            conv_weight=conv.weight,
            conv_bias=conv.bias,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            fc1_weight=fc1.weight.flatten(1),
            fc1_bias=fc1.bias,
            fc2_weight=fc2.weight.flatten(1),
            fc2_bias=fc2.bias,
            scale=self.gamma,
        )
        backend = backend_for("convnext_block", self.backend, stream.x.device)
        options: dict[str, Any] = {"eps": norm.eps, "checkpointing": self.checkpointing}
        options["approximate"] = self.approximate
        return advance(stream, weights, None, hand_on=hand_on, backend=backend, **options)


class FusedStage(nn.Sequential):
    """Fused blocks in a row. Under autocast each hands the next a 16-bit copy of its output."""

    def forward(self, x: Tensor) -> Tensor:
        stream = Stream(x.permute(0, 2, 3, 1))
        for number, block in enumerate(self, 1):
            assert isinstance(block, FusedBlock)
            stream = block.advance(stream, hand_on=number < len(self))
        return stream.x.permute(0, 3, 1, 2)


class _RecomputedBlock(ConvNeXtBlock):
    """A block that `convnext_block` cannot take, with checkpointing."""

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


def fuse_blocks(module: nn.Module, backend: Backend, checkpointing: bool) -> bool:
    """Replace the ConvNeXt blocks under `module`, and say whether there were any."""
    found = False
    for name, child in module.named_children():
        if FusedBlock.can_replace(child):
            setattr(module, name, FusedBlock(child, backend, checkpointing))
            found = True
        elif type(child) is ConvNeXtBlock and checkpointing:
            child.__class__, found = _RecomputedBlock, True
        elif fuse_blocks(child, backend, checkpointing):
            found = True
            if type(child) is nn.Sequential and all(isinstance(x, FusedBlock) for x in child):
                setattr(module, name, FusedStage(*child))
    return found
