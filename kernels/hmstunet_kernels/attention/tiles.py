"""Triton helpers that place an attention program on the map, and move its tiles.

A program owns COLUMNS columns of HEADS_PER_BLOCK heads, all of one dilation r. A column is ROWS
pixels that lie r apart, one above the other. Such pixels share taps: a column loads and unpacks
(ROWS + K - 1) * K keys, where separate pixels would need ROWS * K * K. Tap t of the column's pixel
`row` is the column's tap `row * K + t`.

A tile has a row for each (column, head) and that head's channels along it, so that a thread holds
16 bytes of one head. `C` holds the compile-time constants of gpu.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Place(NamedTuple):
    """Where a program's tile lies. Tensors have an entry for each of the tile's rows."""

    inside: tuple
    """For each tap of the column, whether it is in the map."""
    shifts: tuple
    """From the column's top pixel to each tap, in pixels."""
    pixel: tl.tensor
    """The column's top pixel, counted through the batch."""
    head: tl.tensor
    pair: tl.tensor
    """Where that pixel and head save the pair of their first tap."""
    area: tl.tensor


class Access(NamedTuple):
    pointers: tl.tensor
    mask: tl.tensor


class Pair(NamedTuple):
    """What the backward's first kernel saves for each tap."""

    weight: tl.tensor
    grad_dot: tl.tensor


@triton.jit
def find_place(height, width, blocks, C: tl.constexpr):
    """Finds this program's columns. `blocks` programs cover one image for one block of heads."""
    HEAD_BLOCKS: tl.constexpr = C.HEADS // C.HEADS_PER_BLOCK
    head_block = tl.program_id(0) % HEAD_BLOCKS
    block = tl.program_id(0) // HEAD_BLOCKS % blocks
    image = (tl.program_id(0) // HEAD_BLOCKS // blocks).to(tl.int64)

    group = head_block // (HEAD_BLOCKS // C.GROUPS)
    dilation = 0
    for i in tl.static_range(C.GROUPS):
        dilation = tl.where(group == i, C.DILATIONS[i], dilation)
    # A longer step leaves the map just as this one does, and could overflow.
    step_y, step_x = tl.minimum(dilation, height), tl.minimum(dilation, width)

    item = tl.arange(0, C.COLUMNS * C.HEADS_PER_BLOCK)
    column = block * C.COLUMNS + item // C.HEADS_PER_BLOCK
    strip, x = column // width, column % width
    y = strip // step_y * step_y * C.ROWS + strip % step_y

    inside = ()  # For each tap of the column.
    shifts = ()  # From the column's top pixel to that tap, in pixels.
    for a in tl.static_range(-(C.K // 2), C.ROWS + C.K // 2):
        row_inside = (y + a * step_y).to(tl.uint32) < height.to(tl.uint32)
        for b in tl.static_range(-(C.K // 2), C.K // 2 + 1):
            inside += (row_inside & ((x + b * step_x).to(tl.uint32) < width.to(tl.uint32)),)
            shifts += (a * step_y * width + b * step_x,)

    pixel, area = y * width + x, (height * width).to(tl.int64)
    head = item % C.HEADS_PER_BLOCK
    # The saved pairs are [B, HEAD_BLOCKS, K * K, H * W, HEADS_PER_BLOCK, 2].
    pair = (image * HEAD_BLOCKS + head_block) * C.TAPS * area + pixel
    pair = pair * C.HEADS_PER_BLOCK + head
    return Place(
        inside, shifts, image * area + pixel, head_block * C.HEADS_PER_BLOCK + head, pair, area
    )


@triton.jit
def _address(
    ptr, PITCH: tl.constexpr, UNIT: tl.constexpr, place, tap: tl.constexpr, C: tl.constexpr
):
    """The pointers and the mask of one tap. `ptr` counts in units of UNIT channels."""
    lane = tl.arange(0, C.BLOCK_D // UNIT)[None, :]
    start = ptr + (place.pixel * (PITCH // UNIT) + place.head * (C.D // UNIT))[:, None] + lane
    mask = place.inside[tap][:, None]
    if C.BLOCK_D != C.D:
        mask &= lane < C.D // UNIT
    return Access(start + place.shifts[tap].to(tl.int64) * (PITCH // UNIT), mask)


@triton.jit
def load_tap(ptr, PITCH: tl.constexpr, place, tap: tl.constexpr, C: tl.constexpr):
    """One tap of the column in fp32, with zeros outside the map."""
    if C.PAIRED:  # One instruction per bf16 value, where a conversion takes up to two.
        access = _address(ptr.to(tl.pointer_type(tl.uint32)), PITCH, 2, place, tap, C)
        words = tl.load(access.pointers, access.mask, other=0)
        x = tl.interleave(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        access = _address(ptr, PITCH, 1, place, tap, C)
        x = tl.load(access.pointers, access.mask, other=0).to(tl.float32)
    return x


@triton.jit
def store_pixel(ptr, PITCH: tl.constexpr, place, row: tl.constexpr, x, C: tl.constexpr):
    access = _address(ptr, PITCH, 1, place, row * C.K + C.CENTRE, C)
    tl.store(access.pointers, x, access.mask)


@triton.jit
def _pair_offset(place, tap: tl.constexpr, t: tl.constexpr, C: tl.constexpr):
    """From `place.pair` to where the pixel at the column's `tap` keeps the pair of its tap t."""
    return (t * place.area + place.shifts[tap]) * C.HEADS_PER_BLOCK


@triton.jit
def _per_thread(x, C: tl.constexpr):
    """A value per head as [heads, threads of a head], in the layout of a tile.

    A plain broadcast would take the layout of the store that follows, and reach it through
    shared memory. The maximum of equal integers compiles to nothing.
    """
    bits = x.to(tl.int32, bitcast=True)[:, None].broadcast_to(x.shape[0], C.BLOCK_D)
    bits = bits.reshape(x.shape[0], C.THREADS_PER_HEAD, C.BLOCK_D // C.THREADS_PER_HEAD)
    return tl.max(bits, 2).to(tl.float32, bitcast=True)


@triton.jit
def store_pair(ptr, place, row: tl.constexpr, t: tl.constexpr, low, high, C: tl.constexpr):
    """Saves two numbers for tap t of a pixel. Each head's first thread stores them as one word."""
    offset = _pair_offset(place, row * C.K + C.CENTRE, t, C)
    inside = place.inside[row * C.K + C.CENTRE]
    lane = tl.arange(0, 2 * C.THREADS_PER_HEAD)[None, :]
    values = tl.join(_per_thread(low, C), _per_thread(high, C))
    values = values.reshape(low.shape[0], 2 * C.THREADS_PER_HEAD)
    pointers = ptr + 2 * place.pair[:, None] + lane + 2 * offset
    tl.store(pointers, values, inside[:, None] & (lane < 2))


@triton.jit
def load_mirrored_pair(ptr, place, row: tl.constexpr, t: tl.constexpr, C: tl.constexpr):
    """What the pixel at tap t saved for this pixel, which is its tap -t. Zeros outside the map."""
    DTYPE: tl.constexpr = ptr.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    HALF: tl.constexpr = tl.uint32 if BITS == 32 else tl.uint16
    WORD: tl.constexpr = tl.uint64 if BITS == 32 else tl.uint32
    offset = _pair_offset(place, row * C.K + t, C.TAPS - 1 - t, C)
    inside = place.inside[row * C.K + t]
    word = tl.load(ptr.to(tl.pointer_type(WORD)) + place.pair + offset, inside, other=0)
    low = word.to(HALF).to(DTYPE, bitcast=True)
    high = (word >> BITS).to(HALF).to(DTYPE, bitcast=True)
    return Pair(low.to(tl.float32), high.to(tl.float32))
