"""The Triton kernels of LayerNorm over a map's channels. The depthwise op and the block use them
too.

A program owns ROWS whole pixels at a time. Each kernel reads and writes every element once.
"""

import triton
import triton.language as tl

from ..triton_tiles import load_floats, load_vector, store_column_sums, store_tile, tile_at


@triton.jit
def _channel_mean(x, C: tl.constexpr):
    return tl.sum(x, 1, keep_dims=True) / C.CHANNELS


@triton.jit(do_not_specialize=["pixels"])
def norm_forward_kernel(
    z_ptr,
    bias_ptr,
    gain_ptr,
    shift_ptr,
    out_ptr,
    normalised_ptr,
    rstd_ptr,
    eps,
    pixels,
    C: tl.constexpr,
):
    """Normalises z + bias. The bias and any output may be None."""
    tile = tile_at(tl.program_id(0).to(tl.int64) * C.ROWS, 0, pixels, C.ROWS, C.COLUMNS)
    z = load_floats(z_ptr, tile, C.CHANNELS)
    if bias_ptr is not None:
        z += load_vector(bias_ptr, tile.columns, C.CHANNELS)
    centred = tl.where(tile.columns < C.CHANNELS, z - _channel_mean(z, C), 0.0)
    rstd = tl.rsqrt(_channel_mean(centred * centred, C) + eps)
    normalised = centred * rstd
    store_tile(normalised_ptr, tile, normalised, C.CHANNELS)
    if rstd_ptr is not None:
        tl.store(rstd_ptr + tile.rows, rstd, tile.rows < pixels)
    if out_ptr is not None:
        gain = load_vector(gain_ptr, tile.columns, C.CHANNELS)
        shift = load_vector(shift_ptr, tile.columns, C.CHANNELS)
        store_tile(out_ptr, tile, normalised * gain + shift, C.CHANNELS)


@triton.jit(do_not_specialize=["pixels"])
def norm_backward_kernel(
    grad_out_ptr,
    unit_ptr,
    normalised_ptr,
    rstd_ptr,
    gain_ptr,
    grad_z_ptr,
    partials_ptr,
    pixels,
    C: tl.constexpr,
):
    """Writes z's gradient, and partial sums [programs, 3, channels] for the bias, gain and shift.

    `grad_out` counts in units of the number at `unit_ptr`, unless that is None.
    """
    columns = tl.arange(0, C.COLUMNS)[None, :]
    gain = load_vector(gain_ptr, columns, C.CHANNELS)
    zeros = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
    grad_bias, grad_gain, grad_shift = zeros, zeros, zeros
    for block in range(tl.program_id(0), tl.cdiv(pixels, C.ROWS), tl.num_programs(0)):
        tile = tile_at(tl.cast(block, tl.int64) * C.ROWS, 0, pixels, C.ROWS, C.COLUMNS)
        grad_out = load_floats(grad_out_ptr, tile, C.CHANNELS)
        if unit_ptr is not None:
            grad_out *= tl.load(unit_ptr)
        normalised = load_floats(normalised_ptr, tile, C.CHANNELS)
        grad = grad_out * gain
        grad_z = grad - _channel_mean(grad, C) - normalised * _channel_mean(grad * normalised, C)
        grad_z *= load_vector(rstd_ptr, tile.rows, pixels)
        store_tile(grad_z_ptr, tile, grad_z, C.CHANNELS)
        grad_bias += grad_z
        grad_gain += grad_out * normalised
        grad_shift += grad_out
    row = 3 * tl.program_id(0)
    store_column_sums(partials_ptr, row, columns, grad_bias, C.CHANNELS)
    store_column_sums(partials_ptr, row + 1, columns, grad_gain, C.CHANNELS)
    store_column_sums(partials_ptr, row + 2, columns, grad_shift, C.CHANNELS)
