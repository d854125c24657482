"""The encoder: any timm model with features at strides 8, 16 and 32."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from hmstunet_kernels import Backend

from .convnext import fuse_blocks

STRIDES = (8, 16, 32)


class PretrainedWeightsError(OSError):
    """The encoder's pretrained weights could not be fetched or read."""


class Encoder(nn.Module):
    """Three feature maps, each normalised and widened to a multiple of `multiple` channels."""

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool,
        weights: Path | None,
        multiple: int,
        backend: Backend,
        checkpointing: bool,
    ) -> None:
        super().__init__()
        self.backbone = _create_backbone(name, pretrained, weights)
        if not fuse_blocks(self.backbone, backend, checkpointing) and checkpointing:
            raise ValueError(f"checkpointing needs a ConvNeXt encoder, got {name!r}")
        native_widths = self.backbone.feature_info.channels()
        self.widths = [-(-width // multiple) * multiple for width in native_widths]
        self.outputs = nn.ModuleList(
            nn.Sequential(
                LayerNorm2d(native),
                nn.Identity() if width == native else nn.Conv2d(native, width, 1),
            )
            for native, width in zip(native_widths, self.widths, strict=True)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.backbone(image)
        return [output(x) for output, x in zip(self.outputs, features, strict=True)]


def _create_backbone(name: str, pretrained: bool, weights: Path | None) -> Any:
    options: dict[str, Any] = {"features_only": True, "out_indices": _stage_indices(name)}
    if not pretrained and weights is None:
        return timm.create_model(name, **options)
    if weights is not None:
        options["pretrained_cfg_overlay"] = {"file": str(weights)}
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # The hub, its HTTP client and each file format have their own.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        source = "download the weights" if weights is None else f"read {weights} as weights"
        raise PretrainedWeightsError(
            f"could not {source} of {name} ({cause}); give a local file of them with "
            "--encoder-weights FILE, or start from random weights with --no-pretrained"
        ) from error


def _stage_indices(name: str) -> tuple[int, ...]:
    # A name such as "hf-hub:..." would download, and a checkpoint that holds one must not.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"unknown encoder {name!r}; use a timm name, such as convnext_tiny")
    try:
        with torch.device("meta"):
            probe: Any = timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise ValueError(f"encoder {name!r} cannot be used: {error}") from error
    strides = [stage["reduction"] for stage in probe.feature_info.info]
    if not set(STRIDES) <= set(strides):
        raise ValueError(f"encoder {name!r} has strides {strides}, and must have 8, 16 and 32")
    if getattr(probe, "output_fmt", "NCHW") != "NCHW":
        raise ValueError(f"encoder {name!r} gives {probe.output_fmt} features, and must give NCHW")
    last_at_stride = {stride: index for index, stride in enumerate(strides)}
    return tuple(last_at_stride[stride] for stride in STRIDES)
