"""The whole network (section 3.1 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hmstunet_kernels import Backend

from .dcab import DCAB
from .decoder import DecoderFPN, DensityHead
from .encoder import STRIDES, Encoder
from .layers import use_our_layers
from .msvit import HEADS, MSViT
from .recompute import recompute

STRIDE = STRIDES[0]
"""Pixels per cell of the density map."""


@dataclass(frozen=True)
class ModelConfig:
    """What decides the network's shape: `HMSTUNet(**asdict(config))` builds it again."""

    encoder: str = "convnext_small.fb_in1k"
    mdca_kernel_size: int = 1
    decoder_width: int = 96
    msvit_strides: tuple[int, ...] = STRIDES
    dcab_strides: tuple[int, ...] = STRIDES

    def __post_init__(self) -> None:
        if self.mdca_kernel_size < 1 or self.mdca_kernel_size % 2 == 0:
            raise ValueError(f"mdca_kernel_size must be odd, got {self.mdca_kernel_size}")
        if self.decoder_width < 1:
            raise ValueError(f"decoder_width must be positive, got {self.decoder_width}")
        for name in ("msvit_strides", "dcab_strides"):
            if not set(getattr(self, name)) <= set(STRIDES):
                raise ValueError(f"{name} must be among {STRIDES}, got {getattr(self, name)}")


class Stage(nn.Module):
    """MSViT and DCAB side by side at one stride. With neither, the feature passes through."""

    def __init__(
        self, channels: int, stride: int, config: ModelConfig, backend: Backend, checkpointing: bool
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleDict()
        if stride in config.msvit_strides:
            self.branches["msvit"] = MSViT(channels, backend)
        if stride in config.dcab_strides:
            self.branches["dcab"] = DCAB(channels, config.mdca_kernel_size, backend)
        self.out_channels = channels // 2 * len(self.branches) or channels
        self.recomputed = ("msvit", "dcab") if checkpointing else ()

    def forward(self, x: Tensor) -> Tensor:
        outputs = [
            recompute(branch, x) if name in self.recomputed else branch(x)
            for name, branch in self.branches.items()
        ]
        return torch.cat(outputs, dim=1) if outputs else x


class HMSTUNet(nn.Module):
    """Maps ImageNet-normalised RGB [B, 3, H, W] to a density [B, 1, ceil(H/8), ceil(W/8)].

    The density's sum is the count. State dicts are the same under every backend.

    Args:
        encoder: A timm model with features at strides 8, 16 and 32.
        pretrained: Download the encoder's weights.
        mdca_kernel_size: The dynamic convolutions' side; above 1 they have a spatial gate.
        backend: "auto", "reference", or "fused" to demand every kernel that the device has.
        encoder_weights: A local file of the encoder's weights, in place of the download.
        decoder_width: Channels of the feature pyramid.
        msvit_strides: The stages that have an MSViT block.
        dcab_strides: The stages that have a DCAB.
        checkpointing: Save only each block's input, and run the block again in the backward.
    """

    def __init__(
        self,
        encoder: str = ModelConfig.encoder,
        pretrained: bool = False,
        mdca_kernel_size: int = ModelConfig.mdca_kernel_size,
        backend: Backend = "auto",
        *,
        encoder_weights: Path | None = None,
        decoder_width: int = ModelConfig.decoder_width,
        msvit_strides: Sequence[int] = STRIDES,
        dcab_strides: Sequence[int] = STRIDES,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.config = ModelConfig(
            encoder, mdca_kernel_size, decoder_width, tuple(msvit_strides), tuple(dcab_strides)
        )
        self.encoder = Encoder(
            encoder,
            pretrained=pretrained,
            weights=encoder_weights,
            backend=backend,
            checkpointing=checkpointing,
            multiple=8 * HEADS,  # Whole 16-byte vectors in every head.
        )
        stages = [
            Stage(width, stride, self.config, backend, checkpointing)
            for width, stride in zip(self.encoder.widths, STRIDES, strict=True)
        ]
        self.stages = nn.ModuleList(stages)
        self.decoder = DecoderFPN([stage.out_channels for stage in stages], decoder_width)
        self.head = DensityHead(decoder_width)
        use_our_layers(self, backend)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        if image.dim() != 4 or image.shape[1] != 3:
            raise ValueError(f"image must have shape [B, 3, H, W], got {list(image.shape)}")
        height, width = image.shape[2:]
        # The encoder's strides would drop the people in a partial last row or column.
        pad_y, pad_x = (_ceil_div(n, STRIDES[-1]) * STRIDES[-1] - n for n in (height, width))
        if torch.compiler.is_compiling() or pad_x or pad_y:  # A trace must serve every size.
            image = F.pad(image, (0, pad_x, 0, pad_y))
        image = image.contiguous(memory_format=torch.channels_last)
        features = [stage(x) for stage, x in zip(self.stages, self.encoder(image), strict=True)]
        density = self.head(self.decoder(features))
        return density[:, :, : _ceil_div(height, STRIDE), : _ceil_div(width, STRIDE)]


def _ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step
