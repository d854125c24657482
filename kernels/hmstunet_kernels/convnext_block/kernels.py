"""The block's streaming kernels, three of which can also compute the product that feeds them.

A program owns tiles of ROWS pixels by COLUMNS of a WIDTH-wide matrix, and touches each element
once. Given no weight, such a kernel reads a product that cuBLAS has written. Given one, [WIDTH,
DEPTH], it computes the tile on tensor cores, and what follows is its epilogue.
"""

import triton
import triton.language as tl

from ..triton_tiles import (
    load_floats,
    load_tile,
    load_vector,
    product,
    store_column_sums,
    store_tile,
    tile_at,
)
from .tiles import add_residual, gelu, per_sample


@triton.jit
def _left_column(C: tl.constexpr):
    """Programs go across first, so that those which read the same pixels run together."""
    return tl.program_id(0) % C.ACROSS * C.COLUMNS


@triton.jit
def _product_tile(source_ptr, weight_ptr, top, pixels, C: tl.constexpr):
    left = _left_column(C)
    if weight_ptr is None:
        total = load_floats(source_ptr, tile_at(top, left, pixels, C.ROWS, C.COLUMNS), C.WIDTH)
    else:
        total = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
        for k in range(0, C.DEPTH, C.STEP):
            a = load_tile(source_ptr, tile_at(top, k, pixels, C.ROWS, C.STEP), C.DEPTH)
            b = load_tile(weight_ptr, tile_at(left, k, C.WIDTH, C.COLUMNS, C.STEP), C.DEPTH)
            total = product(a, b.T, total)
    return total


@triton.jit(do_not_specialize=["pixels"])
def activate_kernel(
    source_ptr, weight_ptr, bias_ptr, hidden_ptr, active_ptr, pixels, C: tl.constexpr
):
    """fc1's product, which is stored without its bias unless `hidden_ptr` is None, and its GELU."""
    top = (tl.program_id(0) // C.ACROSS).to(tl.int64) * C.ROWS
    hidden = _product_tile(source_ptr, weight_ptr, top, pixels, C)
    tile = tile_at(top, _left_column(C), pixels, C.ROWS, C.COLUMNS)
    store_tile(hidden_ptr, tile, hidden, C.WIDTH)
    active = gelu(hidden + load_vector(bias_ptr, tile.columns, C.WIDTH), C).value
    store_tile(active_ptr, tile, active, C.WIDTH)


@triton.jit(do_not_specialize=["pixels", "area"])
def residual_kernel(
    source_ptr,
    weight_ptr,
    x_ptr,
    bias_ptr,
    scale_ptr,
    sample_scale_ptr,
    out_ptr,
    low_ptr,
    pixels,
    area,
    C: tl.constexpr,
):
    """fc2's product, and the residual."""
    top = (tl.program_id(0) // C.ACROSS).to(tl.int64) * C.ROWS
    branch = _product_tile(source_ptr, weight_ptr, top, pixels, C)
    tile = tile_at(top, _left_column(C), pixels, C.ROWS, C.COLUMNS)
    add_residual(
        branch, tile, x_ptr, bias_ptr, scale_ptr, sample_scale_ptr, out_ptr, low_ptr, area, C.WIDTH
    )


@triton.jit(do_not_specialize=["pixels", "area"])
def residual_backward_kernel(
    grad_out_ptr,
    grad_low_ptr,
    sample_scale_ptr,
    total_ptr,
    grad_branch_ptr,
    partials_ptr,
    pixels,
    area,
    C: tl.constexpr,
):
    """Adds the two outputs' gradients. Writes the sum, its 16-bit copy for the branch, and partial
    sums [parts, WIDTH] for fc2's bias."""
    part, parts = tl.program_id(0) // C.ACROSS, tl.num_programs(0) // C.ACROSS
    sums = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
    for block in range(part, tl.cdiv(pixels, C.ROWS), parts):
        top = tl.cast(block, tl.int64) * C.ROWS
        tile = tile_at(top, _left_column(C), pixels, C.ROWS, C.COLUMNS)
        grad = load_floats(grad_out_ptr, tile, C.WIDTH)
        if grad_low_ptr is not None:
            grad += load_floats(grad_low_ptr, tile, C.WIDTH)
        store_tile(total_ptr, tile, grad, C.WIDTH)
        grad = per_sample(grad, sample_scale_ptr, tile, area)
        store_tile(grad_branch_ptr, tile, grad, C.WIDTH)
        sums += grad
    columns = _left_column(C) + tl.arange(0, C.COLUMNS)[None, :]
    store_column_sums(partials_ptr, part, columns, sums, C.WIDTH)


@triton.jit(do_not_specialize=["pixels"])
def activate_backward_kernel(
    source_ptr,
    weight_ptr,
    bias_ptr,
    hidden_ptr,
    active_ptr,
    grad_hidden_ptr,
    partials_ptr,
    pixels,
    C: tl.constexpr,
):
    """The product back through fc2, and then through GELU. Also writes GELU's output again, and
    partial sums [parts, WIDTH] for fc1's bias."""
    part, parts = tl.program_id(0) // C.ACROSS, tl.num_programs(0) // C.ACROSS
    columns = _left_column(C) + tl.arange(0, C.COLUMNS)[None, :]
    bias = load_vector(bias_ptr, columns, C.WIDTH)
    # Beside a product's accumulator there are no registers for a whole tile of sums.
    sums = tl.zeros((C.ROWS if weight_ptr is None else 1, C.COLUMNS), tl.float32)
    for block in range(part, tl.cdiv(pixels, C.ROWS), parts):
        top = tl.cast(block, tl.int64) * C.ROWS
        grad = _product_tile(source_ptr, weight_ptr, top, pixels, C)
        tile = tile_at(top, _left_column(C), pixels, C.ROWS, C.COLUMNS)
        active = gelu(load_floats(hidden_ptr, tile, C.WIDTH) + bias, C)
        grad *= active.slope
        store_tile(active_ptr, tile, active.value, C.WIDTH)
        store_tile(grad_hidden_ptr, tile, grad, C.WIDTH)
        sums += grad if weight_ptr is None else tl.sum(grad, 0, keep_dims=True)
    store_column_sums(partials_ptr, part, columns, sums, C.WIDTH)
