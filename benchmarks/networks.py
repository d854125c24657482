"""The network and the training step as each rival builds them, from the same weights."""

from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import published, rivals
from benchmarks.timing import DEVICE
from hmstunet import DMCountLoss, HMSTUNet
from hmstunet.data.loader import Batch, Normalize
from hmstunet.model import ModelConfig
from hmstunet.training.graph import GraphedBackward
from hmstunet.training.step import TrainStep, make_optimizer
from hmstunet_kernels import DilatedAttention, DynamicConv2d

# Each rival's arguments to HMSTUNet. The first three then lose its fused blocks.
OPTIONS: dict[str, dict[str, Any]] = {
    "published": {"backend": "reference"},
    "eager": {"backend": "reference"},
    "compiled": {"backend": "reference"},
    "reference": {"backend": "reference"},
    "fused": {},
    "checkpointing": {"checkpointing": True},
}
PLAIN = ("published", "eager", "compiled")


class _UnfoldAttention(DilatedAttention):
    def forward(self, x: Tensor) -> Tensor:
        qkv = F.conv2d(x.permute(0, 3, 1, 2), self.qkv.weight[..., None, None], self.qkv.bias)
        return self.proj(published.unfold_attention(qkv.contiguous()))


class _ConvolvingAttention(DilatedAttention):
    def forward(self, x: Tensor) -> Tensor:
        def linear(layer: nn.Linear, x: Tensor) -> Tensor:
            weight = layer.weight[..., None, None]
            return F.conv2d(x.permute(0, 3, 1, 2), weight, layer.bias).permute(0, 2, 3, 1)

        return linear(self.proj, self.attend(linear(self.qkv, x)))


class _GroupedConv(DynamicConv2d):
    def forward(self, x: Tensor) -> Tensor:
        return published.grouped_dynamic_conv(x, *self.operands(x))


class _ChannelsFirst(HMSTUNet):
    def forward(self, image: Tensor) -> Tensor:
        features = zip(self.stages, self.encoder(image.contiguous()), strict=True)
        return self.head(self.decoder([stage(x) for stage, x in features]))


def network(
    rival: str, encoder: str = ModelConfig.encoder, convolving: bool | None = None
) -> HMSTUNet:
    """With `convolving`, linear layers are 1 x 1 convolutions. By default, where that is faster."""
    torch.manual_seed(0)
    model = HMSTUNet(encoder, **OPTIONS[rival])
    if rival in PLAIN:
        if convolving is None:
            convolving = rival != "published" and rivals.prefers_convolutions(DEVICE)
        backbone = timm.create_model(
            encoder, features_only=True, out_indices=(1, 2, 3), conv_mlp=convolving
        )
        weights = model.encoder.backbone.state_dict()
        backbone.load_state_dict(
            {name: weights[name].view(x.shape) for name, x in backbone.state_dict().items()}
        )
        model.encoder.backbone = backbone
        # A subclass changes `forward` alone, so swapping it in keeps the weights.
        swaps: dict[type, type] = {
            DilatedAttention: _ConvolvingAttention if convolving else DilatedAttention
        }
        layout = torch.channels_last
        if rival == "published":
            swaps = {
                DilatedAttention: _UnfoldAttention,
                DynamicConv2d: _GroupedConv,
                HMSTUNet: _ChannelsFirst,
            }
            layout = torch.contiguous_format
        for module in model.modules():
            for kind, subclass in swaps.items():
                if isinstance(module, kind):
                    module.__class__ = subclass
        model.to(memory_format=layout)
    return model.to(DEVICE)


def uses_bf16(rival: str, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and rival != "published"


def loss_of(rival: str, longest: int) -> DMCountLoss:
    if rival in ("fused", "checkpointing"):
        return DMCountLoss()
    return rivals.RivalLoss(rivals.solver(rival, longest))


def optimizer_of(rival: str, model: HMSTUNet) -> torch.optim.Optimizer:
    if rival == "published":
        return torch.optim.AdamW(model.parameters(), lr=1e-5)
    return make_optimizer(model, 1e-5)


def training_step(
    rival: str, model: HMSTUNet, dtype: torch.dtype, example: Batch
) -> Callable[[Batch], Tensor]:
    """A function that takes one step on a batch from the loader, and returns its loss."""
    longest = int(example.offsets.diff().max())
    loss, optimizer = loss_of(rival, longest), optimizer_of(rival, model)
    bf16 = uses_bf16(rival, dtype)
    if rival not in PLAIN:
        step = TrainStep(model, loss, optimizer, precision="bf16" if bf16 else "fp32")
        if DEVICE.type == "cuda":  # As `hmstunet train` does.
            step.tune(example)
        return lambda batch: step(batch)[0]
    forward: nn.Module = rivals.compiled(model) if rival == "compiled" else model
    normalize = Normalize(DEVICE)
    # The rivals get our CUDA graph. The published loss reads values back, so it cannot have one.
    graph = GraphedBackward(model) if DEVICE.type == "cuda" and rival != "published" else None

    def backward(batch: Batch, _size: int) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, bf16, cache_enabled=False):
            density = forward(normalize(batch.images))
        total: Tensor = loss(density, batch.points, batch.offsets).total
        total.backward()
        return total.detach()

    def plain_step(batch: Batch) -> Tensor:
        batch, size = batch.to(DEVICE), len(batch.images)
        optimizer.zero_grad()
        total = graph(backward, batch, size, last=True) if graph else backward(batch, size)
        optimizer.step()
        return total

    return plain_step
