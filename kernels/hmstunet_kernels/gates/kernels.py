"""The gate network's Triton kernels. As PyTorch's layers it is forty tiny launches, and here two.

A program owns one sample, and reads the weights in tiles of STEP rows or columns. The backward
computes the hidden layer again, and writes that sample's share of every parameter's gradient.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..triton_tiles import load_floats, load_vector, store_tile, tile_at


class Hidden(NamedTuple):
    normalised: tl.tensor
    rstd: tl.tensor
    active: tl.tensor


@triton.jit
def _hidden_layer(means_ptr, squeeze_ptr, gain_ptr, shift_ptr, eps, C: tl.constexpr):
    unit = tl.arange(0, C.UNITS)
    sums = tl.zeros((C.UNITS, C.STEP), tl.float32)
    for left in range(0, C.CHANNELS, C.STEP):
        tile = tile_at(0, left, C.HIDDEN, C.UNITS, C.STEP)
        sums += load_floats(squeeze_ptr, tile, C.CHANNELS) * load_vector(
            means_ptr, tile.columns, C.CHANNELS
        )
    hidden = tl.sum(sums, 1)
    centred = tl.where(unit < C.HIDDEN, hidden - tl.sum(hidden) / C.HIDDEN, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / C.HIDDEN + eps)
    scaled = centred * rstd * load_vector(gain_ptr, unit, C.HIDDEN) + load_vector(
        shift_ptr, unit, C.HIDDEN
    )
    return Hidden(centred * rstd, rstd, tl.where(scaled < 0, 0.0, scaled))


@triton.jit
def _gate_offsets(index, gate: tl.constexpr, C: tl.constexpr):
    """Gates are stored one after another, each as [batch, size]."""
    batch, sample = tl.num_programs(0).to(tl.int64), tl.program_id(0).to(tl.int64)
    return batch * C.STARTS[gate] + sample * C.SIZES[gate] + index


@triton.jit
def gates_forward_kernel(
    means_ptr, squeeze_ptr, gain_ptr, shift_ptr, expand_ptr, bias_ptr, out_ptr, eps, C: tl.constexpr
):
    means_ptr += tl.program_id(0).to(tl.int64) * C.CHANNELS
    active = _hidden_layer(means_ptr, squeeze_ptr, gain_ptr, shift_ptr, eps, C).active
    for gate in tl.static_range(C.GATES):
        for top in range(0, C.SIZES[gate], C.STEP):
            index = tl.arange(0, C.STEP) + top
            tile = tile_at(top, 0, C.SIZES[gate], C.STEP, C.UNITS)
            weight = load_floats(expand_ptr + C.STARTS[gate] * C.HIDDEN, tile, C.HIDDEN)
            logits = tl.sum(weight * active[None, :], 1)
            logits += load_vector(bias_ptr + C.STARTS[gate], index, C.SIZES[gate])
            if gate == 0:  # The softmax fits one step.
                logits = tl.where(index < C.SIZES[gate], logits, float("-inf"))
                powers = tl.exp(logits - tl.max(logits))
                values = powers / tl.sum(powers)
            else:
                values = 1 / (1 + tl.exp(-logits))
            tl.store(out_ptr + _gate_offsets(index, gate, C), values, index < C.SIZES[gate])


@triton.jit
def gates_backward_kernel(
    grad_out_ptr,
    out_ptr,
    means_ptr,
    squeeze_ptr,
    gain_ptr,
    shift_ptr,
    expand_ptr,
    grad_means_ptr,
    partials_ptr,
    eps,
    C: tl.constexpr,
):
    """A row of the partial sums holds each weight's gradient, in the order of `Weights`."""
    sample, unit = tl.program_id(0).to(tl.int64), tl.arange(0, C.UNITS)
    means_ptr += sample * C.CHANNELS
    grad_squeeze_ptr = partials_ptr + sample * C.PARAMETERS
    grad_norm_ptr = grad_squeeze_ptr + C.HIDDEN * C.CHANNELS
    grad_expand_ptr = grad_norm_ptr + 2 * C.HIDDEN
    grad_bias_ptr = grad_expand_ptr + C.STARTS[C.GATES] * C.HIDDEN
    hidden = _hidden_layer(means_ptr, squeeze_ptr, gain_ptr, shift_ptr, eps, C)

    sums = tl.zeros((C.STEP, C.UNITS), tl.float32)
    for gate in tl.static_range(C.GATES):
        for top in range(0, C.SIZES[gate], C.STEP):
            index = tl.arange(0, C.STEP) + top
            offsets, inside = _gate_offsets(index, gate, C), index < C.SIZES[gate]
            values = tl.load(out_ptr + offsets, inside, other=0)
            grad = tl.load(grad_out_ptr + offsets, inside, other=0) * values
            grad_logits = grad - values * (tl.sum(grad) if gate == 0 else grad)
            tl.store(grad_bias_ptr + C.STARTS[gate] + index, grad_logits, inside)
            tile = tile_at(top, 0, C.SIZES[gate], C.STEP, C.UNITS)
            outer = grad_logits[:, None] * hidden.active[None, :]
            store_tile(grad_expand_ptr + C.STARTS[gate] * C.HIDDEN, tile, outer, C.HIDDEN)
            sums += grad_logits[:, None] * load_floats(
                expand_ptr + C.STARTS[gate] * C.HIDDEN, tile, C.HIDDEN
            )

    grad_scaled = tl.where(hidden.active > 0, tl.sum(sums, 0), 0.0)
    tl.store(grad_norm_ptr + unit, grad_scaled * hidden.normalised, unit < C.HIDDEN)
    tl.store(grad_norm_ptr + C.HIDDEN + unit, grad_scaled, unit < C.HIDDEN)
    scaled = grad_scaled * load_vector(gain_ptr, unit, C.HIDDEN)
    drift = tl.sum(scaled) + hidden.normalised * tl.sum(scaled * hidden.normalised)
    grad_hidden = ((scaled - drift / C.HIDDEN) * hidden.rstd)[:, None]
    for left in range(0, C.CHANNELS, C.STEP):
        block = tile_at(0, left, C.HIDDEN, C.UNITS, C.STEP)
        means = load_vector(means_ptr, block.columns, C.CHANNELS)
        store_tile(grad_squeeze_ptr, block, grad_hidden * means, C.CHANNELS)
        grad_means = tl.sum(
            grad_hidden * load_floats(squeeze_ptr, block, C.CHANNELS), 0, keep_dims=True
        )
        tl.store(
            grad_means_ptr + sample * C.CHANNELS + block.columns,
            grad_means,
            block.columns < C.CHANNELS,
        )
