"""One launch folds a block's weights into the form that its products take, and one unfolds their
gradients. Both run on every call, so no copy of a weight can go stale.

LayerNorm's gain and shift fold into fc1. The layer scale folds into fc2 only for the backward, and
only after it has been divided by its largest magnitude, the `unit`: at 1e-6 it would turn fp16
weights into zeros. Gradients inside the branch count in that unit, which is put back in fp32.
"""

import triton
import triton.language as tl

from ..triton_tiles import add_parts, load_floats, load_vector, store_tile, tile_at


@triton.jit
def _unit(scale_ptr, C: tl.constexpr):
    scale = load_vector(scale_ptr, tl.arange(0, C.ALL_CHANNELS), C.CHANNELS)
    return tl.maximum(tl.max(tl.abs(scale)), 1e-30)


@triton.jit
def _in_parameter(index, C: tl.constexpr):
    """cuDNN takes [CHANNELS, TAPS], as the parameter is, and our kernels [TAPS, CHANNELS]."""
    return index % C.CHANNELS * C.TAPS + index // C.CHANNELS if C.TAPS_FIRST else index


@triton.jit
def fold_kernel(
    conv_ptr,
    gain_ptr,
    shift_ptr,
    fc1_ptr,
    fc1_bias_ptr,
    fc2_ptr,
    scale_ptr,
    taps_ptr,
    folded_fc1_ptr,
    folded_bias_ptr,
    folded_fc2_ptr,
    fc1_back_ptr,
    fc2_back_ptr,
    unit_ptr,
    C: tl.constexpr,
):
    """A program owns ROWS hidden channels, and a share of the taps. Every matrix that it writes is
    [HIDDEN, CHANNELS], but for `folded_fc2`, which is that only if FC2_TURNED."""
    top = tl.program_id(0) * C.ROWS
    own = top + tl.arange(0, C.ROWS)
    unit = 1.0 if scale_ptr is None else _unit(scale_ptr, C)
    bias = load_vector(fc1_bias_ptr, own, C.HIDDEN)
    for left in range(0, C.CHANNELS, C.COLUMNS):
        tile = tile_at(top, left, C.HIDDEN, C.ROWS, C.COLUMNS)
        fc1 = load_floats(fc1_ptr, tile, C.CHANNELS)
        bias += tl.sum(fc1 * load_vector(shift_ptr, tile.columns, C.CHANNELS), 1)
        store_tile(
            folded_fc1_ptr, tile, fc1 * load_vector(gain_ptr, tile.columns, C.CHANNELS), C.CHANNELS
        )
        store_tile(fc1_back_ptr, tile, fc1, C.CHANNELS)

        turned = tile_at(left, top, C.CHANNELS, C.COLUMNS, C.ROWS)
        fc2 = load_floats(fc2_ptr, turned, C.HIDDEN)
        if C.FC2_TURNED:
            store_tile(folded_fc2_ptr, tile, fc2.T, C.CHANNELS)
        else:
            store_tile(folded_fc2_ptr, turned, fc2, C.HIDDEN)
        if scale_ptr is not None:
            fc2 *= load_vector(scale_ptr, turned.rows, C.CHANNELS) / unit
        store_tile(fc2_back_ptr, tile, fc2.T, C.CHANNELS)
    tl.store(folded_bias_ptr + own, bias, own < C.HIDDEN)
    if tl.program_id(0) == 0:
        tl.store(unit_ptr, unit)

    for first in range(tl.program_id(0) * 256, C.CHANNELS * C.TAPS, tl.num_programs(0) * 256):
        index = first + tl.arange(0, 256)
        source = _in_parameter(index, C)
        inside = index < C.CHANNELS * C.TAPS
        tl.store(
            taps_ptr + index, tl.load(conv_ptr + source, inside, other=0).to(tl.float32), inside
        )


@triton.jit(do_not_specialize=["fc1_parts", "fc2_parts", "norm_parts", "conv_parts"])
def unfold_kernel(
    gain_ptr,
    shift_ptr,
    fc2_ptr,
    fc2_bias_ptr,
    scale_ptr,
    unit_ptr,
    fc1_partials_ptr,
    fc2_partials_ptr,
    norm_partials_ptr,
    conv_partials_ptr,
    grad_conv_ptr,
    grad_fc1_ptr,
    grad_fc1_bias_ptr,
    grad_fc2_ptr,
    grad_fc2_bias_ptr,
    grad_scale_ptr,
    grad_conv_bias_ptr,
    grad_gain_ptr,
    grad_shift_ptr,
    fc1_parts,
    fc2_parts,
    norm_parts,
    conv_parts,
    C: tl.constexpr,
):
    """Turns the two products into the weights' gradients in place, and adds up the partial sums.

    The first programs own ROWS rows of fc1 each, the others ROWS rows of fc2, and all a share of
    the taps. fc2's product lacks the layer scale, which gives the scale's gradient with no need for
    fc2's output.
    """
    if conv_partials_ptr is not None:
        for first in range(tl.program_id(0) * 64, C.CHANNELS * C.TAPS, tl.num_programs(0) * 64):
            index = tl.arange(0, 64) + first
            taps = add_parts(conv_partials_ptr, conv_parts, index, C.CHANNELS * C.TAPS)
            tl.store(grad_conv_ptr + _in_parameter(index, C), taps, index < C.CHANNELS * C.TAPS)
    FC1_PROGRAMS: tl.constexpr = (C.HIDDEN + C.ROWS - 1) // C.ROWS
    if tl.program_id(0) < FC1_PROGRAMS:
        top = tl.program_id(0) * C.ROWS
        own, unit = top + tl.arange(0, C.ROWS), tl.load(unit_ptr)
        grad_bias = add_parts(fc1_partials_ptr, fc1_parts, own, C.HIDDEN) * unit
        tl.store(grad_fc1_bias_ptr + own, grad_bias, own < C.HIDDEN)
        for left in range(0, C.CHANNELS, C.COLUMNS):
            tile = tile_at(top, left, C.HIDDEN, C.ROWS, C.COLUMNS)
            gain = load_vector(gain_ptr, tile.columns, C.CHANNELS) * unit
            shift = load_vector(shift_ptr, tile.columns, C.CHANNELS)
            grad = load_floats(grad_fc1_ptr, tile, C.CHANNELS) * gain + grad_bias[:, None] * shift
            store_tile(grad_fc1_ptr, tile, grad, C.CHANNELS)
    else:
        _unfold_fc2(
            fc2_ptr,
            fc2_bias_ptr,
            scale_ptr,
            fc2_partials_ptr,
            grad_fc2_ptr,
            grad_fc2_bias_ptr,
            grad_scale_ptr,
            (tl.program_id(0) - FC1_PROGRAMS) * C.ROWS,
            fc2_parts,
            C,
        )
        channel = (tl.program_id(0) - FC1_PROGRAMS) * C.ROWS + tl.arange(0, C.ROWS)
        targets = (grad_conv_bias_ptr, grad_gain_ptr, grad_shift_ptr)
        for i in tl.static_range(3):
            total = add_parts(
                norm_partials_ptr, norm_parts, channel + i * C.CHANNELS, 3 * C.CHANNELS
            )
            tl.store(targets[i] + channel, total, channel < C.CHANNELS)


@triton.jit
def _unfold_fc2(
    weight_ptr,
    bias_ptr,
    scale_ptr,
    partials_ptr,
    grad_ptr,
    grad_bias_ptr,
    grad_scale_ptr,
    top,
    parts,
    C: tl.constexpr,
):
    own = top + tl.arange(0, C.ROWS)
    grad_bias = add_parts(partials_ptr, parts, own, C.CHANNELS)
    if scale_ptr is not None:
        scale = load_vector(scale_ptr, own, C.CHANNELS)
        sums = tl.zeros((C.ROWS, C.COLUMNS), tl.float32)
        for left in range(0, C.HIDDEN, C.COLUMNS):
            tile = tile_at(top, left, C.CHANNELS, C.ROWS, C.COLUMNS)
            grad = load_floats(grad_ptr, tile, C.HIDDEN)
            sums += grad * load_floats(weight_ptr, tile, C.HIDDEN)
            store_tile(grad_ptr, tile, grad * scale[:, None], C.HIDDEN)
        grad_scale = tl.sum(sums, 1) + grad_bias * load_vector(bias_ptr, own, C.CHANNELS)
        tl.store(grad_scale_ptr + own, grad_scale, own < C.CHANNELS)
        grad_bias *= scale
    tl.store(grad_bias_ptr + own, grad_bias, own < C.CHANNELS)
