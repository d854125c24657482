"""The Triton kernels of the depthwise convolution. layer_norm/ has the normalisation.

Maps are read as [B * H, W, C], so a program's lines may belong to several images. A thread holds 16
bytes of channels for a strip of RUN pixels along a line, and each value that it loads serves up to
K taps. Lines of a program lie one above the other, and share their loads through L1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..triton_tiles import product

SIZES = ["lines", "height", "width"]


class Strips(NamedTuple):
    """A strip for each row of a tile."""

    line: tl.tensor
    """Counted through the batch."""
    left: tl.tensor
    channel: tl.tensor
    lines: tl.tensor
    height: tl.tensor
    width: tl.tensor


class Line(NamedTuple):
    """Where a strip starts, some lines up or down, and whether that is in the same image."""

    offset: tl.tensor
    inside: tl.tensor


@triton.jit
def _shifted(strips, dy, C: tl.constexpr):
    y = (strips.line % strips.height).to(tl.int32) + dy
    inside = (y.to(tl.uint32) < strips.height.to(tl.uint32)) & (strips.line < strips.lines)
    pixel = (strips.line + dy).to(tl.int64) * strips.width + strips.left
    if C.CHANNELS % C.BLOCK_C != 0:
        inside &= strips.channel < C.CHANNELS
    return Line(pixel * C.CHANNELS + strips.channel, inside)


@triton.jit
def _in_map(strips, line, dx):
    return line.inside & ((strips.left + dx).to(tl.uint32) < strips.width.to(tl.uint32))


@triton.jit
def _load(ptr, strips, line, dx, C: tl.constexpr):
    pointers = ptr + line.offset + dx * C.CHANNELS
    return tl.load(pointers, _in_map(strips, line, dx), other=0).to(tl.float32)


@triton.jit
def _tap_index(a, b, C: tl.constexpr):
    """The input's gradient is the same convolution with the window turned round."""
    return C.K * C.K - 1 - (a * C.K + b) if C.MIRRORED else a * C.K + b


@triton.jit
def _own_strips(line, channel, lines, height, width, C: tl.constexpr):
    """Programs go through the channels, then along the lines, then down."""
    CHANNEL_BLOCKS: tl.constexpr = (C.CHANNELS + C.BLOCK_C - 1) // C.BLOCK_C
    block, across = tl.program_id(0) // CHANNEL_BLOCKS, tl.cdiv(width, C.RUN)
    channel += tl.program_id(0) % CHANNEL_BLOCKS * C.BLOCK_C
    line += block // across * C.LINES
    return Strips(line, block % across * C.RUN, channel, lines, height, width)


@triton.jit(do_not_specialize=SIZES)
def depthwise_strips_kernel(x_ptr, taps_ptr, out_ptr, lines, height, width, C: tl.constexpr):
    """out = x * taps, which are [K * K, C]. A program owns LINES x RUN pixels of BLOCK_C
    channels."""
    line, channel = tl.arange(0, C.LINES)[:, None], tl.arange(0, C.BLOCK_C)[None, :]
    strips = _own_strips(line, channel, lines, height, width, C)
    channel = strips.channel.broadcast_to(C.LINES, C.BLOCK_C)
    sums = (tl.zeros((C.LINES, C.BLOCK_C), tl.float32),) * C.RUN
    for a in range(C.K):
        source = _shifted(strips, a - C.K // 2, C)
        values = ()
        for j in tl.static_range(C.RUN + C.K - 1):
            values += (_load(x_ptr, strips, source, j - C.K // 2, C),)
        for b in tl.static_range(C.K):
            pointers = taps_ptr + _tap_index(a, b, C) * C.CHANNELS + channel
            if C.CHANNELS % C.BLOCK_C != 0:
                tap = tl.load(pointers, channel < C.CHANNELS, other=0).to(tl.float32)
            else:
                tap = tl.load(pointers).to(tl.float32)
            grown = ()
            for j in tl.static_range(C.RUN):
                grown += (sums[j] + tap * values[j + b],)
            sums = grown
    target = _shifted(strips, 0, C)
    for j in tl.static_range(C.RUN):
        tl.store(out_ptr + target.offset + j * C.CHANNELS, sums[j], _in_map(strips, target, j))


@triton.jit(do_not_specialize=SIZES)
def depthwise_banded_kernel(x_ptr, taps_ptr, out_ptr, lines, height, width, C: tl.constexpr):
    """The same on tensor cores. For each channel and row of the window, LINES x 2 RUN inputs are
    multiplied by a [2 RUN, RUN] matrix that holds that row's taps on its diagonals."""
    line, channel = tl.arange(0, C.LINES)[None, :, None], tl.arange(0, C.BLOCK_C)[:, None, None]
    strips = _own_strips(line, channel, lines, height, width, C)
    dx = tl.arange(0, 2 * C.RUN)[None, None, :] - C.K // 2
    column = tl.arange(0, C.RUN)[None, None, :]
    b = tl.arange(0, 2 * C.RUN)[None, :, None] - column
    on_band = (b >= 0) & (b < C.K) & (strips.channel < C.CHANNELS)
    sums = tl.zeros((C.BLOCK_C, C.LINES, C.RUN), tl.float32)
    for a in range(C.K):
        source = _shifted(strips, a - C.K // 2, C)
        needed = _in_map(strips, source, dx) & (dx < C.RUN + C.K // 2)
        values = tl.load(x_ptr + source.offset + dx * C.CHANNELS, needed, other=0)
        band = tl.load(
            taps_ptr + _tap_index(a, b, C) * C.CHANNELS + strips.channel, on_band, other=0
        )
        sums = product(values, band, sums)
    target = _shifted(strips, 0, C)
    tl.store(out_ptr + target.offset + column * C.CHANNELS, sums, _in_map(strips, target, column))


@triton.jit(do_not_specialize=SIZES)
def depthwise_taps_backward_kernel(
    x_ptr, grad_z_ptr, partials_ptr, lines, height, width, C: tl.constexpr
):
    """Writes partial sums [parts, K, K, C] of the taps' gradients.

    A tile's rows are 8 rows of the window (K are real) for each of LINES lines. So a thread sums K
    taps, and the threads of a program share what they load. A part walks down a column of strips.
    """
    CHANNEL_BLOCKS: tl.constexpr = (C.CHANNELS + C.BLOCK_C - 1) // C.BLOCK_C
    part, parts = tl.program_id(0) // CHANNEL_BLOCKS, tl.num_programs(0) // CHANNEL_BLOCKS
    channel = tl.program_id(0) % CHANNEL_BLOCKS * C.BLOCK_C + tl.arange(0, C.BLOCK_C)[None, :]
    row = tl.arange(0, 8 * C.LINES)[:, None]
    dy = tl.minimum(row // C.LINES, C.K - 1) - C.K // 2
    down = tl.cdiv(lines, C.LINES)
    blocks = down * tl.cdiv(width, C.RUN)
    share = tl.cdiv(blocks, parts)
    sums = (tl.zeros((8 * C.LINES, C.BLOCK_C), tl.float32),) * C.K
    for block in range(part * share, tl.minimum(part * share + share, blocks)):
        line = block % down * C.LINES + row % C.LINES
        strips = Strips(line, block // down * C.RUN, channel, lines, height, width)
        centre, source = _shifted(strips, 0, C), _shifted(strips, dy, C)
        values = ()
        for j in tl.static_range(C.RUN + C.K - 1):
            values += (_load(x_ptr, strips, source, j - C.K // 2, C),)
        for j in tl.static_range(C.RUN):
            grad = _load(grad_z_ptr, strips, centre, j, C)
            grown = ()
            for b in tl.static_range(C.K):
                grown += (sums[b] + grad * values[j + b],)
            sums = grown
    a = tl.arange(0, 8)[:, None]
    for b in tl.static_range(C.K):
        total = tl.sum(sums[b].reshape(8, C.LINES, C.BLOCK_C), 1)
        pointers = partials_ptr + ((part * C.K + a) * C.K + b) * C.CHANNELS + channel
        tl.store(pointers, total, (a < C.K) & (channel < C.CHANNELS))
