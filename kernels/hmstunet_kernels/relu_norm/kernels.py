"""ReLU, then BatchNorm by the batch's own statistics, in two launches each way.

A program owns COLUMNS channels of every `parts`-th block of ROWS pixels. The first kernel leaves
two partial sums a channel, and each program of the second adds them up for itself. With no
`grad_out` they are the forward. The ReLU's output is never written.
"""

import triton
import triton.language as tl

from ..triton_tiles import (
    add_parts,
    load_floats,
    load_vector,
    store_column_sums,
    store_tile,
    tile_at,
)


@triton.jit
def _relu(x):
    return tl.where(x < 0, 0.0, x)


@triton.jit(do_not_specialize=["pixels"])
def relu_norm_sums_kernel(x_ptr, grad_out_ptr, moments_ptr, partials_ptr, pixels, C: tl.constexpr):
    """Writes [parts, 2, CHANNELS]: the sums of u and u * u, or of grad_out and grad_out * u.

    u is measured from the mean, or in the forward from the first pixel, so that nothing cancels.
    """
    part, parts = tl.program_id(0) // C.ACROSS, tl.num_programs(0) // C.ACROSS
    left = tl.program_id(0) % C.ACROSS * C.COLUMNS
    columns = left + tl.arange(0, C.COLUMNS)[None, :]
    origin = _relu(load_vector(x_ptr if grad_out_ptr is None else moments_ptr, columns, C.CHANNELS))
    first = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
    second = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
    for block in range(part, tl.cdiv(pixels, C.ROWS), parts):
        tile = tile_at(block * C.ROWS, left, pixels, C.ROWS, C.COLUMNS)
        u = tl.where(tile.rows < pixels, _relu(load_floats(x_ptr, tile, C.CHANNELS)) - origin, 0.0)
        factor = u if grad_out_ptr is None else load_floats(grad_out_ptr, tile, C.CHANNELS)
        first += factor
        second += factor * u
    store_column_sums(partials_ptr, 2 * part, columns, first, C.CHANNELS)
    store_column_sums(partials_ptr, 2 * part + 1, columns, second, C.CHANNELS)


@triton.jit(do_not_specialize=["pixels", "summed_parts"])
def relu_norm_apply_kernel(
    x_ptr,
    grad_out_ptr,
    moments_ptr,
    partials_ptr,
    gain_ptr,
    shift_ptr,
    out_ptr,
    grad_gain_ptr,
    grad_shift_ptr,
    eps,
    pixels,
    summed_parts,
    C: tl.constexpr,
):
    """Writes the output and the moments [mean, unbiased variance], or the three gradients."""
    part, parts = tl.program_id(0) // C.ACROSS, tl.num_programs(0) // C.ACROSS
    left = tl.program_id(0) % C.ACROSS * C.COLUMNS
    channel = left + tl.arange(0, C.COLUMNS)
    owner = (channel < C.CHANNELS) & (part == 0)
    first = add_parts(partials_ptr, summed_parts, channel, 2 * C.CHANNELS)
    second = add_parts(partials_ptr, summed_parts, channel + C.CHANNELS, 2 * C.CHANNELS)
    if grad_out_ptr is None:
        mean = _relu(load_vector(x_ptr, channel, C.CHANNELS)) + first / pixels
        unbiased = _relu(second - first * first / pixels) / (pixels - 1)
        tl.store(moments_ptr + channel, mean, owner)
        tl.store(moments_ptr + C.CHANNELS + channel, unbiased, owner)
    else:
        mean = load_vector(moments_ptr, channel, C.CHANNELS)
        unbiased = load_vector(moments_ptr + C.CHANNELS, channel, C.CHANNELS)
    rstd = tl.rsqrt(unbiased - unbiased / pixels + eps)
    if grad_out_ptr is None:
        offset = load_vector(shift_ptr, channel, C.CHANNELS)
    else:
        tl.store(grad_gain_ptr + channel, second * rstd, owner)
        tl.store(grad_shift_ptr + channel, first, owner)
        slope, offset = second * rstd * rstd / pixels, first / pixels
    gain = (load_vector(gain_ptr, channel, C.CHANNELS) * rstd)[None, :]

    for block in range(part, tl.cdiv(pixels, C.ROWS), parts):
        tile = tile_at(block * C.ROWS, left, pixels, C.ROWS, C.COLUMNS)
        x = load_floats(x_ptr, tile, C.CHANNELS)
        u = _relu(x) - mean[None, :]
        if grad_out_ptr is None:
            out = u * gain + offset[None, :]
        else:
            grad = (
                load_floats(grad_out_ptr, tile, C.CHANNELS) - offset[None, :] - u * slope[None, :]
            )
            out = tl.where(x > 0, grad * gain, 0.0)
        store_tile(out_ptr, tile, out, C.CHANNELS)
