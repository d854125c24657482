"""Triton helpers that the block's kernels share: GELU, and the residual."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..triton_tiles import load_floats, load_vector, store_tile


class Gelu(NamedTuple):
    value: tl.tensor
    slope: tl.tensor


@triton.jit
def gelu(x, C: tl.constexpr):
    """A kernel that ignores the slope does not compute it."""
    return _tanh_gelu(x) if C.TANH_FORM else _exact_gelu(x)


@triton.jit
def _tanh_gelu(x):
    """x * sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    z = tl.minimum(tl.maximum(x, -10.0), 10.0)
    small = tl.exp2(-tl.abs(z) * (2.30220819 + 0.10294324 * z * z))
    large = 1 / (1 + small)
    sigmoid = tl.where(x < 0, small * large, large)
    return Gelu(
        x * sigmoid, sigmoid + z * small * large * large * (1.59576912 + 0.214064449 * z * z)
    )


@triton.jit
def _exact_gelu(x):
    """The exact GELU to within 1e-7, in a third of the instructions of `tl.erf`.

    The logarithm of the normal distribution's tail is nearly a parabola, so a short polynomial fits
    it.
    """
    a = tl.minimum(tl.abs(x), 6.0)
    power = (5.1854667e-06 * a - 2.27285551e-05) * a - 5.33640504e-04
    power = ((power * a + 7.5830783e-03) * a - 5.28557995e-02) * a - 0.459089741
    tail = tl.exp2((power * a - 1.15111946) * a - 0.999999726)
    cdf = tl.where(x < 0, tail, 1 - tail)
    density = tl.exp2(-0.72134752 * x * x - 1.32574806)  # exp(-x^2 / 2) / sqrt(2 pi)
    return Gelu(x * cdf, cdf + x * density)


@triton.jit
def per_sample(x, sample_scale_ptr, tile, area):
    if sample_scale_ptr is not None:
        factor = tl.load(sample_scale_ptr + tile.rows // area, tile.rows < tile.height, other=0)
        x *= factor.to(tl.float32)
    return x


@triton.jit
def add_residual(
    branch,
    tile,
    x_ptr,
    bias_ptr,
    scale_ptr,
    sample_scale_ptr,
    out_ptr,
    low_ptr,
    area,
    WIDTH: tl.constexpr,
):
    """From fc2's product to the block's output and its 16-bit copy. The scales apply in fp32."""
    branch += load_vector(bias_ptr, tile.columns, WIDTH)
    if scale_ptr is not None:
        branch *= load_vector(scale_ptr, tile.columns, WIDTH)
    out = load_floats(x_ptr, tile, WIDTH) + per_sample(branch, sample_scale_ptr, tile, area)
    store_tile(out_ptr, tile, out, WIDTH)
    store_tile(low_ptr, tile, out, WIDTH)
