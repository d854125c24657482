"""The Triton attention kernels. tiles.py says what a program owns.

They are bound by instructions as much as by memory, so each tap is loaded and unpacked once for all
the pixels of a column that share it. Values are tuples of tiles, indexed at compile time:
`weights[row][t]` belongs to tap t of the column's pixel `row`.

The backward is two gathers and no atomics. The kernel over queries saves each tap's softmax weight
and logit gradient, and the kernel over keys reads them mirrored.
"""

import triton
import triton.language as tl

from .tiles import find_place, load_mirrored_pair, load_tap, store_pair, store_pixel

LOG2_E = tl.constexpr(1.4426950408889634)
SIZES = ["height", "width", "blocks"]  # Never compiled in, not even as "is 1" or "divides by 16".


@triton.jit
def _window_dots(
    a_ptr, A_PITCH: tl.constexpr, factor, b_ptr, B_PITCH: tl.constexpr, place, C: tl.constexpr
):
    """`dots[row][t]`: factor * a at the pixel, dotted with b at its tap."""
    centres = ()
    for row in tl.static_range(C.ROWS):
        centres += (load_tap(a_ptr, A_PITCH, place, row * C.K + C.CENTRE, C) * factor,)
    dots = ((),) * C.ROWS
    for tap in tl.static_range((C.ROWS + C.K - 1) * C.K):
        b = load_tap(b_ptr, B_PITCH, place, tap, C)
        grown = ()
        for row in tl.static_range(C.ROWS):
            if tap >= row * C.K and tap < row * C.K + C.TAPS:
                grown += (dots[row] + (tl.sum(centres[row] * b, 1),),)
            else:
                grown += (dots[row],)
        dots = grown
    return dots


@triton.jit
def _window_sums(
    weights, b_ptr, B_PITCH: tl.constexpr, out_ptr, OUT_PITCH: tl.constexpr, place, C: tl.constexpr
):
    """Stores at each pixel the sum over t of `weights[row][t]` * b at that tap."""
    sums = ()
    for tap in tl.static_range((C.ROWS + C.K - 1) * C.K):
        b = load_tap(b_ptr, B_PITCH, place, tap, C)
        grown = ()
        for row in tl.static_range(C.ROWS):
            if tap >= row * C.K + C.TAPS:
                grown += (sums[row],)
            elif tap > row * C.K:
                grown += (sums[row] + weights[row][tap - row * C.K][:, None] * b,)
            elif tap == row * C.K:
                grown += (weights[row][0][:, None] * b,)
        sums = grown
    for row in tl.static_range(C.ROWS):
        store_pixel(out_ptr, OUT_PITCH, place, row, sums[row], C)


@triton.jit
def _attention_weights(q_ptr, k_ptr, scale, place, C: tl.constexpr):
    dots = _window_dots(q_ptr, C.Q_PITCH, scale * LOG2_E, k_ptr, C.K_PITCH, place, C)
    weights = ()
    for row in tl.static_range(C.ROWS):
        logits = ()
        top = dots[row][C.CENTRE]  # The centre is never masked, so the maximum is finite.
        for t in tl.static_range(C.TAPS):
            logit = dots[row][t]
            if C.MASKED and t != C.CENTRE:
                logit = tl.where(place.inside[row * C.K + t], logit, float("-inf"))
            logits += (logit,)
            top = tl.maximum(top, logit)
        powers = [tl.exp2(logit - top) for logit in logits]
        total = powers[0]
        for t in tl.static_range(1, C.TAPS):
            total += powers[t]
        inverse = 1 / total
        weights += ([power * inverse for power in powers],)
    return weights


@triton.jit(do_not_specialize=SIZES)
def attention_forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, height, width, blocks, C: tl.constexpr
):
    place = find_place(height, width, blocks, C)
    weights = _attention_weights(q_ptr, k_ptr, scale, place, C)
    _window_sums(weights, v_ptr, C.V_PITCH, out_ptr, C.OUT_PITCH, place, C)


@triton.jit(do_not_specialize=SIZES)
def attention_queries_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    grad_out_ptr,
    grad_q_ptr,
    saved_ptr,
    scale,
    height,
    width,
    blocks,
    C: tl.constexpr,
):
    """Writes the gradient of q and the saved pairs, each unless its pointer is None."""
    place = find_place(height, width, blocks, C)
    weights = _attention_weights(q_ptr, k_ptr, scale, place, C)
    grad_weights = _window_dots(grad_out_ptr, C.OUT_PITCH, 1.0, v_ptr, C.V_PITCH, place, C)
    grad_dots = ()
    for row in tl.static_range(C.ROWS):
        mean = weights[row][0] * grad_weights[row][0]
        for t in tl.static_range(1, C.TAPS):
            mean += weights[row][t] * grad_weights[row][t]
        grads = ()
        for t in tl.static_range(C.TAPS):
            grads += (weights[row][t] * scale * (grad_weights[row][t] - mean),)
            if saved_ptr is not None:
                store_pair(saved_ptr, place, row, t, weights[row][t], grads[t], C)
        grad_dots += (grads,)
    if grad_q_ptr is not None:
        _window_sums(grad_dots, k_ptr, C.K_PITCH, grad_q_ptr, C.GRAD_PITCH, place, C)


@triton.jit(do_not_specialize=SIZES)
def attention_keys_kernel(
    q_ptr, grad_out_ptr, saved_ptr, grad_k_ptr, grad_v_ptr, height, width, blocks, C: tl.constexpr
):
    """Writes the gradients of k and v, each unless its pointer is None."""
    place = find_place(height, width, blocks, C)
    weights, grad_dots = (), ()
    for row in tl.static_range(C.ROWS):
        pairs = ()
        for t in tl.static_range(C.TAPS):
            pairs += (load_mirrored_pair(saved_ptr, place, row, t, C),)
        weights += ([pair.weight for pair in pairs],)
        grad_dots += ([pair.grad_dot for pair in pairs],)
    if grad_k_ptr is not None:
        _window_sums(grad_dots, q_ptr, C.Q_PITCH, grad_k_ptr, C.GRAD_PITCH, place, C)
    if grad_v_ptr is not None:
        _window_sums(weights, grad_out_ptr, C.OUT_PITCH, grad_v_ptr, C.GRAD_PITCH, place, C)
