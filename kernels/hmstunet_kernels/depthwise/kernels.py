"""The Triton kernels of the depthwise convolution and LayerNorm.

A tile is COLUMNS neighbouring pixels by BLOCK_C channels, and a program walks it down ROWS rows.
For each column of the window, ROWS + K - 1 loads then feed ROWS * K products. LayerNorm needs all
of a pixel's channels in one program; the weight's gradient does not, and takes narrow tiles.

Nothing is saved between the passes but x: the backward convolves again. Sums over pixels leave one
row of partial sums per program, for the launcher to add up, so there are no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

SIZES = ["height", "width", "blocks"]


class Place(NamedTuple):
    offset: tl.tensor
    y: tl.tensor
    x: tl.tensor
    channel: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def _find_place(block, first_channel, height, width, blocks, C: tl.constexpr):
    """The top row of a block's tile. `blocks` of them cover one image."""
    column = (block % blocks).to(tl.int32) * C.COLUMNS + tl.arange(0, C.COLUMNS)[:, None]
    y, x = column // width * C.ROWS, column % width
    channel = first_channel + tl.arange(0, C.BLOCK_C)[None, :]
    pixel = ((block // blocks).to(tl.int64) * height + y) * width + x
    return Place(pixel * C.CHANNELS + channel, y, x, channel, height, width)


@triton.jit
def _address(ptr, place, dy, dx, C: tl.constexpr):
    offset, y, x, channel, height, width = place
    mask = (y + dy).to(tl.uint32) < height.to(tl.uint32)
    mask &= (x + dx).to(tl.uint32) < width.to(tl.uint32)
    return ptr + offset + (width.to(tl.int64) * dy + dx) * C.CHANNELS, mask & (channel < C.CHANNELS)


@triton.jit
def _load(ptr, place, dy, dx, C: tl.constexpr):
    pointers, mask = _address(ptr, place, dy, dx, C)
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def _store(ptr, place, row, value, C: tl.constexpr):
    pointers, mask = _address(ptr, place, row, 0, C)
    tl.store(pointers, value, mask)


@triton.jit
def _load_parameter(table_ptr, row, place, C: tl.constexpr):
    """A row of the fp32 table: the K * K taps, the bias, and LayerNorm's weight and bias."""
    channel = place.channel.broadcast_to(C.COLUMNS, C.BLOCK_C)
    return tl.load(table_ptr + row * C.CHANNELS + channel, channel < C.CHANNELS, other=0)


@triton.jit
def _convolve(x_ptr, table_ptr, start, place, MIRROR: tl.constexpr, C: tl.constexpr):
    """A tile per row: `start` plus the convolution."""
    sums = (start,) * C.ROWS
    for b in range(C.K):
        column = ()
        for a in tl.static_range(C.ROWS + C.K - 1):
            column += (_load(x_ptr, place, a - C.K // 2, b - C.K // 2, C),)
        for a in tl.static_range(C.K):
            tap = C.TAPS - 1 - (a * C.K + b) if MIRROR else a * C.K + b
            weight = _load_parameter(table_ptr, tap, place, C)
            grown = ()
            for row in tl.static_range(C.ROWS):
                grown += (sums[row] + weight * column[row + a],)
            sums = grown
    return sums


@triton.jit
def _channel_mean(x, C: tl.constexpr):
    return tl.sum(x, 1, keep_dims=True) / C.CHANNELS


@triton.jit
def _normalise(z, eps, place, C: tl.constexpr):
    """z with zero mean and unit variance over the channels, and the factor that scaled it."""
    centred = tl.where(place.channel < C.CHANNELS, z - _channel_mean(z, C), 0.0)
    factor = tl.rsqrt(_channel_mean(centred * centred, C) + eps)
    return centred * factor, factor


@triton.jit
def _store_partial(ptr, index, x, place, C: tl.constexpr):
    channel = place.channel
    total = tl.sum(x, 0, keep_dims=True)
    tl.store(ptr + index.to(tl.int64) * C.CHANNELS + channel, total, channel < C.CHANNELS)


@triton.jit(do_not_specialize=SIZES)
def depthwise_forward_kernel(
    x_ptr, table_ptr, out_ptr, eps, height, width, blocks, C: tl.constexpr
):
    place = _find_place(tl.program_id(0), 0, height, width, blocks, C)
    z = _convolve(x_ptr, table_ptr, _load_parameter(table_ptr, C.TAPS, place, C), place, False, C)
    gain = _load_parameter(table_ptr, C.TAPS + 1, place, C)
    shift = _load_parameter(table_ptr, C.TAPS + 2, place, C)
    for row in tl.static_range(C.ROWS):
        normalised, _ = _normalise(z[row], eps, place, C)
        _store(out_ptr, place, row, normalised * gain + shift, C)


@triton.jit(do_not_specialize=SIZES)
def depthwise_norm_backward_kernel(
    x_ptr,
    table_ptr,
    grad_out_ptr,
    grad_z_ptr,
    partials_ptr,
    eps,
    height,
    width,
    blocks,
    C: tl.constexpr,
):
    """Writes the gradient of the convolution's output z, and partial sums [programs, 3, channels]
    for the bias and LayerNorm's weight and bias."""
    place = _find_place(tl.program_id(0), 0, height, width, blocks, C)
    z = _convolve(x_ptr, table_ptr, _load_parameter(table_ptr, C.TAPS, place, C), place, False, C)
    gain = _load_parameter(table_ptr, C.TAPS + 1, place, C)
    grad_bias, grad_gain, grad_shift = tl.zeros_like(gain), tl.zeros_like(gain), tl.zeros_like(gain)
    for row in tl.static_range(C.ROWS):
        normalised, factor = _normalise(z[row], eps, place, C)
        grad_out = _load(grad_out_ptr, place, row, 0, C)
        grad = grad_out * gain
        grad_z = grad - _channel_mean(grad, C) - normalised * _channel_mean(grad * normalised, C)
        grad_z *= factor
        _store(grad_z_ptr, place, row, grad_z, C)
        grad_bias += grad_z
        grad_gain += grad_out * normalised
        grad_shift += grad_out
    _store_partial(partials_ptr, 3 * tl.program_id(0), grad_bias, place, C)
    _store_partial(partials_ptr, 3 * tl.program_id(0) + 1, grad_gain, place, C)
    _store_partial(partials_ptr, 3 * tl.program_id(0) + 2, grad_shift, place, C)


@triton.jit(do_not_specialize=SIZES)
def depthwise_input_backward_kernel(
    grad_z_ptr, table_ptr, grad_x_ptr, height, width, blocks, C: tl.constexpr
):
    place = _find_place(tl.program_id(0), 0, height, width, blocks, C)
    zeros = tl.zeros((C.COLUMNS, C.BLOCK_C), tl.float32)
    grad_x = _convolve(grad_z_ptr, table_ptr, zeros, place, True, C)
    for row in tl.static_range(C.ROWS):
        _store(grad_x_ptr, place, row, grad_x[row], C)


@triton.jit(do_not_specialize=["all_blocks", "parts", *SIZES])
def depthwise_weight_backward_kernel(
    x_ptr, grad_z_ptr, partials_ptr, all_blocks, parts, height, width, blocks, C: tl.constexpr
):
    """Writes partial sums [parts, K * K, channels]. A program takes every `parts`-th block."""
    CHANNEL_BLOCKS: tl.constexpr = (C.CHANNELS + C.BLOCK_C - 1) // C.BLOCK_C
    part = tl.program_id(0) // CHANNEL_BLOCKS
    first_channel = tl.program_id(0) % CHANNEL_BLOCKS * C.BLOCK_C
    sums = (tl.zeros((C.COLUMNS, C.BLOCK_C), tl.float32),) * C.TAPS  # Column by column.
    for step in range(tl.cdiv(all_blocks - part, parts)):
        tile = _find_place(part + step * parts, first_channel, height, width, blocks, C)
        grads = ()
        for row in tl.static_range(C.ROWS):
            grads += (_load(grad_z_ptr, tile, row, 0, C),)
        grown = ()
        for b in tl.static_range(C.K):
            column = ()
            for a in tl.static_range(C.ROWS + C.K - 1):
                column += (_load(x_ptr, tile, a - C.K // 2, b - C.K // 2, C),)
            for a in tl.static_range(C.K):
                total = sums[b * C.K + a]
                for row in tl.static_range(C.ROWS):
                    total += grads[row] * column[row + a]
                grown += (total,)
        sums = grown
    place = _find_place(part, first_channel, height, width, blocks, C)
    for a in tl.static_range(C.K):
        for b in tl.static_range(C.K):
            _store_partial(partials_ptr, (part * C.K + a) * C.K + b, sums[b * C.K + a], place, C)
