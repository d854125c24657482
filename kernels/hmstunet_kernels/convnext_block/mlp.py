"""Launches the block's MLP on a GPU: through memory, by cuBLAS or our own products, or on chip.

Maps are [pixels, channels] here. The tilings come from the machine code, and are not yet measured
on a GPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..checks import dense
from ..triton_launch import PROGRAMS, Constants, launch, parts_for, power_of_two
from . import kernels, on_chip_kernels
from .folding import Folded, ForBackward, MlpGradients, optional
from .problem import Block, Outputs


@functools.cache
def _tiling(
    width: int, depth: int = 0, itemsize: int = 0, most_columns: int = 128, tanh_form: bool = False
) -> Constants:
    """For a matrix `width` wide. With a `depth`, the kernel computes the product too."""
    if depth:
        columns = min(max(power_of_two(width), 16), most_columns if width % 128 in (0, 96) else 64)
        step = 128 // itemsize if depth % 64 == 0 else 64 // itemsize
        rows, warps = (128, 8) if itemsize == 2 else (64, 8)
        tile = {"ROWS": rows, "COLUMNS": columns, "STEP": step, "STAGES": 3, "WARPS": warps}
    else:  # 16 elements a thread, in rows that divide the width where they can.
        columns = min(max(width & -width, 32), 256)
        tile = {"ROWS": 2048 // columns, "COLUMNS": columns, "WARPS": 4}
    return Constants(
        WIDTH=width, DEPTH=depth, ACROSS=-(-width // columns), TANH_FORM=tanh_form, **tile
    )


def _operands(
    source: Tensor,
    weight: Tensor,
    own_product: bool,
    most_columns: int = 128,
    tanh_form: bool = False,
) -> tuple[Constants, Tensor, Tensor | None]:
    """A kernel's tiling and first two arguments, for the product `source @ weight.T`."""
    width, depth = weight.shape
    if own_product:
        return _tiling(width, depth, source.dtype.itemsize, most_columns, tanh_form), source, weight
    return _tiling(width, tanh_form=tanh_form), source @ weight.T, None


def _tanh_form(block: Block) -> bool:
    return block.settings.approximate == "tanh"


def _tiles(pixels: int, constants: Constants) -> int:
    return int(-(-pixels // constants.values["ROWS"]) * constants.values["ACROSS"])


def _new_partials(like: Tensor, constants: Constants) -> Tensor:
    tile = constants.values
    parts = parts_for(len(like), max(tile["ROWS"], 32), most=2 * PROGRAMS // tile["ACROSS"])
    return like.new_empty((parts, tile["WIDTH"]), dtype=torch.float32)


def _residual_arguments(block: Block, outputs: Outputs) -> tuple[Any, ...]:
    x, weights = block.x, block.weights
    scales = optional(weights.scale), optional(block.sample_scale)
    area = x.shape[1] * x.shape[2]
    return (
        dense(x),
        dense(weights.fc2_bias),
        *scales,
        outputs.out,
        outputs.low,
        x.shape[0] * area,
        area,
    )


def forward(
    block: Block,
    rows: Tensor,
    folded: Folded,
    hidden: Tensor | None,
    outputs: Outputs,
    own_products: bool,
) -> None:
    """Fills `outputs`, and `hidden` if it is given."""
    pixels, device = len(rows), rows.device
    active = rows.new_empty((pixels, len(folded.fc1)))
    if own_products:
        constants, *operands = _operands(
            rows, folded.fc1, own_product=True, tanh_form=_tanh_form(block)
        )
    else:
        constants = _tiling(len(folded.fc1), tanh_form=_tanh_form(block))
        operands, hidden = [torch.mm(rows, folded.fc1.T, out=hidden), None], None
    arguments = (*operands, folded.fc1_bias, hidden, active, pixels)
    launch(kernels.activate_kernel, device, _tiles(pixels, constants), constants, *arguments)
    constants, *operands = _operands(active, folded.fc2, own_products)
    arguments = (*operands, *_residual_arguments(block, outputs))
    launch(kernels.residual_kernel, device, _tiles(pixels, constants), constants, *arguments)


def residual_backward(
    block: Block, grad_out: Tensor, grad_low: Tensor | None
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The sum of the two gradients if there are two, the branch's gradient, and its partial
    sums."""
    batch, height, width, channels = grad_out.shape
    total = (
        None
        if grad_low is None
        else torch.empty_like(block.x, memory_format=torch.contiguous_format)
    )
    grad = grad_out.new_empty((batch * height * width, channels), dtype=block.settings.dtype)
    constants = _tiling(channels)
    partials = _new_partials(grad, constants)
    launch(
        kernels.residual_backward_kernel,
        grad.device,
        len(partials) * constants.values["ACROSS"],
        constants,
        dense(grad_out),
        optional(grad_low),
        optional(block.sample_scale),
        total,
        grad,
        partials,
        len(grad),
        height * width,
    )
    return total, grad, partials


def backward(
    block: Block,
    rows: Tensor,
    hidden: Tensor,
    grad: Tensor,
    saved: ForBackward,
    own_products: bool,
    trains: bool,
) -> tuple[Tensor, MlpGradients | None]:
    """The gradient of LayerNorm's output, in units, and the weights' if the MLP `trains`."""
    constants, *operands = _operands(
        grad, saved.fc2_back, own_products, most_columns=64, tanh_form=_tanh_form(block)
    )
    active, grad_hidden = torch.empty_like(hidden) if trains else None, torch.empty_like(hidden)
    partials = _new_partials(grad, constants)
    launch(
        kernels.activate_backward_kernel,
        grad.device,
        len(partials) * constants.values["ACROSS"],
        constants,
        *operands,
        saved.fc1_bias,
        hidden,
        active,
        grad_hidden,
        partials,
        len(grad),
    )
    grad_rows = grad_hidden @ saved.fc1_back
    if active is None:
        return grad_rows, None
    return grad_rows, MlpGradients(
        _in_fp32(grad_hidden.T, rows), partials, _in_fp32(grad.T, active)
    )


def _in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """A sum over all pixels, which would overflow fp16 and lose digits in bf16."""
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


@functools.cache
def _on_chip(hidden: int, channels: int, tanh_form: bool, backward: bool) -> Constants:
    chunk = 64 if channels % 64 == 0 else 32
    wide = channels > 96
    return Constants(
        HIDDEN=hidden,
        CHANNELS=channels,
        CHUNK=chunk,
        CHUNKS=-(-channels // chunk),
        ROWS=64 if backward and wide else 128,
        BAND=(16 if wide else 32) if backward else (32 if wide else 64),
        WARPS=4 if backward and wide else 8,
        STAGES=2,
        TANH_FORM=tanh_form,
    )


def forward_on_chip(block: Block, rows: Tensor, folded: Folded, outputs: Outputs) -> None:
    constants = _on_chip(*folded.fc1.shape, _tanh_form(block), backward=False)
    programs = -(-len(rows) // constants.values["ROWS"])
    arguments = (
        rows,
        folded.fc1,
        folded.fc1_bias,
        folded.fc2,
        *_residual_arguments(block, outputs),
    )
    launch(on_chip_kernels.mlp_forward_kernel, rows.device, programs, constants, *arguments)


def backward_on_chip(
    block: Block, rows: Tensor, fc1: Tensor, grad: Tensor, saved: ForBackward, trains: bool
) -> tuple[Tensor, MlpGradients | None]:
    pixels, (hidden, channels) = len(rows), fc1.shape
    constants = _on_chip(hidden, channels, _tanh_form(block), backward=True)
    sources, grad_rows = (rows, grad, fc1, saved.fc1_bias), torch.empty_like(rows)
    launch(
        on_chip_kernels.mlp_input_backward_kernel,
        rows.device,
        -(-pixels // constants.values["ROWS"]),
        constants,
        *sources,
        saved.fc2_back,
        saved.fc1_back,
        grad_rows,
        pixels,
    )
    if not trains:
        return grad_rows, None
    down = -(-hidden // constants.values["ROWS"])
    parts = parts_for(pixels, rows=256, most=PROGRAMS // 2 // down)
    partials = rows.new_empty((2, parts, hidden, channels), dtype=torch.float32)
    bias_partials = partials.new_empty((parts, hidden))
    for targets in ((saved.fc2_back, partials[0], bias_partials), (None, partials[1], None)):
        kernel = on_chip_kernels.mlp_weight_backward_kernel
        launch(kernel, rows.device, parts * down, constants, *sources, *targets, pixels)
    grad_fc2 = partials.new_empty((channels, hidden))
    torch.sum(partials[1], 0, out=grad_fc2.T)
    return grad_rows, MlpGradients(partials[0].sum(0), bias_partials, grad_fc2)
