"""The MLP of a narrow block, whose hidden activation never leaves the chip.

It goes from one product to the next in registers, BAND hidden channels at a time, and the backward
rebuilds it. The block's own channels are a tuple of CHUNKS tiles, each CHUNK wide, because a tile's
side must be a power of two and 96 and 192 are not.
"""

import triton
import triton.language as tl

from ..triton_tiles import load_tile, load_vector, product, store_tile, tile_at
from .tiles import add_residual, gelu


@triton.jit
def _load_chunks(ptr, top, height, ROWS: tl.constexpr, C: tl.constexpr):
    chunks = ()
    for i in tl.static_range(C.CHUNKS):
        chunks += (load_tile(ptr, tile_at(top, i * C.CHUNK, height, ROWS, C.CHUNK), C.CHANNELS),)
    return chunks


@triton.jit
def _store_chunks(ptr, top, height, chunks, ROWS: tl.constexpr, C: tl.constexpr):
    for i in tl.static_range(C.CHUNKS):
        store_tile(ptr, tile_at(top, i * C.CHUNK, height, ROWS, C.CHUNK), chunks[i], C.CHANNELS)


@triton.jit
def _over_channels(a, b, C: tl.constexpr):
    """a @ b.T, for two tuples of chunks."""
    total = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
    for i in tl.static_range(C.CHUNKS):
        total = product(a[i], b[i].T, total)
    return total


@triton.jit
def _add_products(sums, a, chunks, C: tl.constexpr):
    a = a.to(chunks[0].dtype)
    grown = ()
    for i in tl.static_range(C.CHUNKS):
        grown += (product(a, chunks[i], sums[i]),)
    return grown


@triton.jit(do_not_specialize=["pixels", "area"])
def mlp_forward_kernel(
    normalised_ptr,
    fc1_ptr,
    fc1_bias_ptr,
    fc2_ptr,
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
    """A program takes ROWS pixels to the block's output. Both weights are [HIDDEN, CHANNELS]."""
    top = tl.program_id(0).to(tl.int64) * C.ROWS
    rows = _load_chunks(normalised_ptr, top, pixels, C.ROWS, C)
    sums = (tl.zeros((C.ROWS, C.CHUNK), tl.float32),) * C.CHUNKS
    for first in range(0, C.HIDDEN, C.BAND):
        hidden = _over_channels(rows, _load_chunks(fc1_ptr, first, C.HIDDEN, C.BAND, C), C)
        hidden += load_vector(fc1_bias_ptr, first + tl.arange(0, C.BAND)[None, :], C.HIDDEN)
        fc2 = _load_chunks(fc2_ptr, first, C.HIDDEN, C.BAND, C)
        sums = _add_products(sums, gelu(hidden, C).value, fc2, C)
    for i in tl.static_range(C.CHUNKS):
        tile = tile_at(top, i * C.CHUNK, pixels, C.ROWS, C.CHUNK)
        add_residual(
            sums[i],
            tile,
            x_ptr,
            bias_ptr,
            scale_ptr,
            sample_scale_ptr,
            out_ptr,
            low_ptr,
            area,
            C.CHANNELS,
        )


@triton.jit(do_not_specialize=["pixels"])
def mlp_input_backward_kernel(
    normalised_ptr,
    grad_branch_ptr,
    fc1_ptr,
    fc1_bias_ptr,
    fc2_back_ptr,
    fc1_back_ptr,
    grad_ptr,
    pixels,
    C: tl.constexpr,
):
    """A program takes ROWS pixels back to the gradient of LayerNorm's output."""
    top = tl.program_id(0).to(tl.int64) * C.ROWS
    rows = _load_chunks(normalised_ptr, top, pixels, C.ROWS, C)
    grads = _load_chunks(grad_branch_ptr, top, pixels, C.ROWS, C)
    sums = (tl.zeros((C.ROWS, C.CHUNK), tl.float32),) * C.CHUNKS
    for first in range(0, C.HIDDEN, C.BAND):
        hidden = _over_channels(rows, _load_chunks(fc1_ptr, first, C.HIDDEN, C.BAND, C), C)
        hidden += load_vector(fc1_bias_ptr, first + tl.arange(0, C.BAND)[None, :], C.HIDDEN)
        grad = _over_channels(grads, _load_chunks(fc2_back_ptr, first, C.HIDDEN, C.BAND, C), C)
        fc1 = _load_chunks(fc1_back_ptr, first, C.HIDDEN, C.BAND, C)
        sums = _add_products(sums, grad * gelu(hidden, C).slope, fc1, C)
    _store_chunks(grad_ptr, top, pixels, sums, C.ROWS, C)


@triton.jit(do_not_specialize=["pixels"])
def mlp_weight_backward_kernel(
    normalised_ptr,
    grad_branch_ptr,
    fc1_ptr,
    fc1_bias_ptr,
    fc2_back_ptr,
    partials_ptr,
    bias_partials_ptr,
    pixels,
    C: tl.constexpr,
):
    """Partial sums [parts, HIDDEN, CHANNELS] of fc1's gradient, with [parts, HIDDEN] for its bias.
    With no `fc2_back_ptr`, of fc2's gradient: the registers don't hold both.

    A program owns ROWS hidden channels, and goes through its part of the pixels, BAND at a time.
    """
    DOWN: tl.constexpr = (C.HIDDEN + C.ROWS - 1) // C.ROWS
    part, parts = tl.program_id(0) // DOWN, tl.num_programs(0) // DOWN
    first = tl.program_id(0) % DOWN * C.ROWS
    own = first + tl.arange(0, C.ROWS)
    fc1 = _load_chunks(fc1_ptr, first, C.HIDDEN, C.ROWS, C)
    bias = load_vector(fc1_bias_ptr, own, C.HIDDEN)[:, None]
    if fc2_back_ptr is not None:
        fc2 = _load_chunks(fc2_back_ptr, first, C.HIDDEN, C.ROWS, C)
    sums = (tl.zeros((C.ROWS, C.CHUNK), tl.float32),) * C.CHUNKS
    bias_sums = tl.zeros((C.ROWS,), tl.float32)
    for block in range(part, tl.cdiv(pixels, C.BAND), parts):
        top = tl.cast(block, tl.int64) * C.BAND
        rows = _load_chunks(normalised_ptr, top, pixels, C.BAND, C)
        grads = _load_chunks(grad_branch_ptr, top, pixels, C.BAND, C)
        active = gelu(_over_channels(fc1, rows, C) + bias, C)
        if fc2_back_ptr is None:
            sums = _add_products(sums, active.value, grads, C)
        else:
            grad = _over_channels(fc2, grads, C) * active.slope
            sums = _add_products(sums, grad, rows, C)
            bias_sums += tl.sum(grad, 1)
    start = part.to(tl.int64) * C.HIDDEN
    _store_chunks(partials_ptr + start * C.CHANNELS, first, C.HIDDEN, sums, C.ROWS, C)
    if fc2_back_ptr is not None:
        tl.store(bias_partials_ptr + start + own, bias_sums, own < C.HIDDEN)
