"""The block on a GPU: one pipeline, whose plans differ in who convolves and how the MLP runs.

    fold -> convolution -> LayerNorm -> MLP -> residual

Not yet measured on a GPU.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import dense
from ..depthwise import gpu as depthwise
from ..layer_norm import gpu as norm
from . import folding, mlp
from .declaration import GPU_PLANS, ON_CHIP_CHANNELS, Stages
from .problem import Block, Gradients, Outputs


def _stages(block: Block) -> Stages:
    stages = GPU_PLANS[block.settings.plan]
    fits = block.x.shape[3] <= ON_CHIP_CHANNELS and block.settings.dtype != torch.float32
    return stages._replace(mlp="epilogues") if stages.mlp == "on_chip" and not fits else stages


def new_saved(block: Block) -> list[Tensor]:
    """The normalised pixels and their factors; fc1's output or, to rebuild that, fc1 as it was
    folded; and `ForBackward`."""
    x, stages, (hidden, channels) = block.x, _stages(block), block.weights.fc1_weight.shape
    pixels = x.shape[0] * x.shape[1] * x.shape[2]
    kept = (hidden, channels) if stages.mlp == "on_chip" else (pixels, hidden)
    return [
        x.new_empty((pixels, channels), dtype=block.settings.dtype),
        x.new_empty(pixels, dtype=torch.float32),
        x.new_empty(kept, dtype=block.settings.dtype),
        *folding.new_for_backward(block, stages),
    ]


def forward(block: Block, outputs: Outputs) -> None:
    stages, weights = _stages(block), block.weights
    on_chip = stages.mlp == "on_chip"
    rows, rstd, kept, *rest = outputs.saved or (None, None, None)
    saved = folding.ForBackward(*rest) if outputs.saved else None
    folded = folding.fold(block, stages, saved, fc1=kept if on_chip else None)

    z = _convolve(dense(block.low), folded.taps, stages).flatten(0, 2)
    rows = torch.empty_like(z) if rows is None else rows
    options = {"bias": weights.conv_bias, "normalised": rows, "rstd": rstd}
    norm.forward(z, weights.norm_weight, weights.norm_bias, block.settings.eps, **options)
    del z
    if on_chip:
        mlp.forward_on_chip(block, rows, folded, outputs)
    else:
        mlp.forward(block, rows, folded, kept, outputs, own_products=stages.mlp == "epilogues")


def backward(
    block: Block,
    saved: Sequence[Tensor],
    grad_out: Tensor,
    grad_low: Tensor | None,
    needs: Sequence[bool],
) -> Gradients:
    """`needs` is for the convolution's input and then the weights."""
    stages, weights, trains = _stages(block), block.weights, any(needs[5:])
    rows, rstd, kept, *rest = saved
    folded = folding.ForBackward(*rest)
    total, grad, fc2_bias_parts = mlp.residual_backward(block, grad_out, grad_low)
    if stages.mlp == "on_chip":
        grad_rows, products = mlp.backward_on_chip(block, rows, kept, grad, folded, trains)
    else:
        grad_rows, products = mlp.backward(
            block, rows, kept, grad, folded, stages.mlp == "epilogues", trains
        )
    grad_z = grad.view(block.low.shape)  # The branch's gradient has been used.
    norm_parts = norm.backward_in_parts(
        grad_rows, rows, rstd, weights.norm_weight, grad_z=grad_z, unit=folded.unit
    )
    grad_x, conv_parts = _convolve_backward(grad_z, dense(block.low), folded.taps, stages, needs)
    if products is not None:
        partials = (fc2_bias_parts, norm_parts, conv_parts)
        return Gradients(
            total, grad_x, folding.unfold(block, stages, folded.unit, products, *partials)
        )
    if conv_parts is not None:
        cudnn = stages.convolution == "cudnn"
        conv_parts = conv_parts[0] if cudnn else depthwise.weight_gradient(conv_parts)
    return Gradients(total, grad_x, [conv_parts, *norm_parts.sum(0), *[None] * 5])


def _convolve(x: Tensor, taps: Tensor, stages: Stages) -> Tensor:
    if stages.convolution != "cudnn":
        return depthwise.convolve(x, taps, banded=stages.convolution == "banded")
    z = F.conv2d(x.permute(0, 3, 1, 2), taps, padding=taps.shape[3] // 2, groups=len(taps))
    return z.permute(0, 2, 3, 1).contiguous()


def _convolve_backward(
    grad_z: Tensor, x: Tensor, taps: Tensor, stages: Stages, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of x, and partial sums of the taps', in the layout of `taps`."""
    if stages.convolution != "cudnn":
        banded = stages.convolution == "banded"
        grad_x = (
            depthwise.convolve(grad_z, taps, mirrored=True, banded=banded) if needs[0] else None
        )
        return grad_x, depthwise.taps_gradient_parts(grad_z, x, len(taps)) if needs[1] else None
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad_z.permute(0, 3, 1, 2),
        x.permute(0, 3, 1, 2),
        taps,
        bias_sizes=None,
        stride=[1, 1],
        padding=[taps.shape[3] // 2] * 2,
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=len(taps),
        output_mask=[needs[0], needs[1], False],
    )
    return grad_x.permute(0, 2, 3, 1) if needs[0] else None, dense(grad_weight)[None] if needs[
        1
    ] else None
