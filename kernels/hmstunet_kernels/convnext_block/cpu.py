"""Launches the C++ block of csrc/convnext_block/, after and before csrc/depthwise/.

The C++ computes in fp32. In bf16, on a CPU with instructions for it, oneDNN's products are twice
as fast, so there they run between the depthwise kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import native
from ..checks import as_fp32
from ..depthwise import cpu as depthwise
from .problem import Block, Gradients, Outputs

_PIXEL_STEP = 64  # kPixelStep
# Up to this width, computing fc1 again costs less than writing its output to memory and back.
_REBUILT_CHANNELS = 96


@functools.cache
def _has_bf16_products() -> bool:
    features = torch.cpu.get_capabilities()
    usable = torch.backends.cpu.get_cpu_capability() not in ("AVX2", "DEFAULT")
    return usable and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def _uses_library(block: Block) -> bool:
    return block.settings.dtype == torch.bfloat16 and _has_bf16_products()


def new_saved(block: Block) -> list[Tensor]:
    """The normalised convolution, the factors that normalised it, and fc1's output."""
    x, hidden = block.x, block.weights.fc1_weight.shape[0]
    dtype = torch.bfloat16 if _uses_library(block) else torch.float32
    saved = [x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[:3], dtype=torch.float32)]
    pixels = x.shape[0] * x.shape[1] * x.shape[2]
    if _uses_library(block):
        saved.append(x.new_empty((pixels, hidden), dtype=dtype))
    elif x.shape[3] > _REBUILT_CHANNELS:
        padded = (pixels + _PIXEL_STEP - 1) // _PIXEL_STEP * _PIXEL_STEP
        saved.append(x.new_empty(padded * hidden, dtype=dtype))
    return saved


def forward(block: Block, outputs: Outputs) -> None:
    if _uses_library(block):
        return _library_forward(block, outputs)
    x, out = block.x.float().contiguous(), outputs.out
    target = out if out.dtype == torch.float32 else torch.empty_like(x)
    # With nothing to save, the output holds the normalised pixels until their chunk replaces them.
    normalised, rstd, *hidden = outputs.saved or (target, None)
    depthwise.convolve_and_normalise(
        x, block.weights[:4], block.settings.eps, normalised=normalised, rstd=rstd
    )
    native.call("convnext_block_forward", **_problem(block, normalised, *hidden), x=x, out=target)
    if target is not out:
        out.copy_(target)


def backward(
    block: Block, saved: Sequence[Tensor], grad_out: Tensor, _: None, needs: Sequence[bool]
) -> Gradients:
    """`needs` is for x and then the weights."""
    if _uses_library(block):
        return _library_backward(block, saved, grad_out, needs)
    normalised, rstd, *hidden = saved
    weights, grad_out = block.weights, grad_out.float().contiguous()
    grad_z, sums = torch.empty_like(normalised), rstd.new_empty((4, normalised.shape[3]))
    likes = {"fc1_weight": weights.fc1_weight, "fc1_bias": weights.fc1_bias}
    likes |= {"fc2_weight": weights.fc2_weight, "scale": weights.fc2_bias}
    trains_mlp = any(needs[5:])
    grads = {
        f"grad_{name}": rstd.new_empty(x.shape) if trains_mlp else None for name, x in likes.items()
    }
    problem = _problem(block, normalised, *hidden)
    maps = {"grad_out": grad_out, "rstd": rstd, "grad_z": grad_z, "sums": sums}
    native.call("convnext_block_backward", **problem, **maps, **grads)
    x = block.x.float().contiguous()
    grad_x, grad_conv = depthwise.convolution_backward(
        grad_z, x, weights.conv_weight, needs, grad_out
    )
    fc1_weight, fc1_bias, fc2_weight, scale = grads.values()
    mlp = [fc1_weight, fc1_bias, fc2_weight, sums[3] * problem["scale"], scale]
    return Gradients(None, grad_x, [grad_conv, *sums[:3], *mlp])


def _problem(block: Block, normalised: Tensor, saved: Tensor | None = None) -> dict[str, Any]:
    weights, (batch, height, width, channels) = block.weights, block.x.shape
    return {
        "pixels": batch * height * width,
        "pixels_per_image": height * width,
        "channels": channels,
        "hidden": weights.fc1_weight.shape[0],
        "threads": torch.get_num_threads(),
        "tanh_form": block.settings.approximate == "tanh",
        "normalised": normalised,
        "gain": as_fp32(weights.norm_weight),
        "shift": as_fp32(weights.norm_bias),
        **{name: as_fp32(getattr(weights, name)) for name in weights._fields[4:8]},
        "scale": _scale(block),
        "sample_scale": None if block.sample_scale is None else as_fp32(block.sample_scale),
        "saved": saved,
    }


def _scale(block: Block) -> Tensor:
    scale = block.weights.scale
    return (
        torch.ones(block.x.shape[3], dtype=torch.float32, device="cpu")
        if scale is None
        else as_fp32(scale)
    )


def _per_sample(block: Block, x: Tensor) -> Tensor:
    factors = block.sample_scale
    return x if factors is None else x * factors.float()[:, None, None, None]


def _library_forward(block: Block, outputs: Outputs) -> None:
    weights, low = block.weights, block.x.bfloat16().contiguous()
    normalised, rstd, hidden = outputs.saved or (None, None, None)
    rows = torch.empty_like(low)
    depthwise.convolve_and_normalise(
        low, weights[:4], block.settings.eps, out=rows, normalised=normalised, rstd=rstd
    )
    fc1_weight, fc1_bias, fc2_weight, fc2_bias = (weight.bfloat16() for weight in weights[4:8])
    hidden = torch.addmm(fc1_bias, rows.flatten(0, 2), fc1_weight.T, out=hidden)
    torch.addmm(
        fc2_bias,
        F.gelu(hidden, approximate=block.settings.approximate),
        fc2_weight.T,
        out=rows.flatten(0, 2),
    )
    torch.addcmul(block.x, _per_sample(block, rows), _scale(block), out=outputs.out)


def _library_backward(
    block: Block, saved: Sequence[Tensor], grad_out: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The scale and LayerNorm's gain and shift are applied to the weights, which are small."""
    (normalised, rstd, hidden), weights, scale = saved, block.weights, _scale(block)
    grad = _per_sample(block, grad_out).bfloat16().flatten(0, 2)
    grad_hidden = grad @ (weights.fc2_weight * scale[:, None]).bfloat16()
    grad_hidden = torch.ops.aten.gelu_backward(
        grad_hidden, hidden, approximate=block.settings.approximate
    )
    grad_z = (grad_hidden @ weights.fc1_weight.bfloat16()).view(normalised.shape)
    sums = depthwise.norm_backward(grad_z, normalised, rstd, weights.norm_weight, grad_z=grad_z)
    low = block.x.bfloat16().contiguous()
    grad_x, grad_conv = depthwise.convolution_backward(grad_z, low, weights.conv_weight, needs)

    mlp: list[Tensor | None] = [None] * 5
    if any(needs[5:]):
        fc1_bias, fc2_bias = grad_hidden.sum(0).float(), grad.sum(0).float()
        fc1_weight = (grad_hidden.T @ normalised.flatten(0, 2)) * weights.norm_weight.float()
        fc1_weight.addr_(fc1_bias, weights.norm_bias.float())
        fc2_weight = (grad.T @ F.gelu(hidden, approximate=block.settings.approximate)).float()
        grad_scale = (fc2_weight * weights.fc2_weight).sum(1) + fc2_bias * weights.fc2_bias
        mlp = [fc1_weight, fc1_bias, fc2_weight * scale[:, None], fc2_bias * scale, grad_scale]
    return Gradients(
        None, grad_x if grad_x is None else grad_out + grad_x, [grad_conv, *sums, *mlp]
    )
