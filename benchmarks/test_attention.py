"""Dilated attention at the model's three stages."""

import functools

import pytest

from benchmarks import published, rivals
from benchmarks.calls import assert_same, call_of, random, tolerance_of
from benchmarks.shapes import ON_GPU, STAGES
from benchmarks.timing import DEVICE
from hmstunet_kernels import dilated_attention_packed


@pytest.mark.parametrize("rival", ["fused", "published", "reference", "compiled", "flex"])
@pytest.mark.parametrize("stride", STAGES)
def test_attention(measure, size, dtype, stride, passes, rival):
    pixels, d = size.at(stride), STAGES[stride] // 12
    if rival == "flex" and not ON_GPU and (passes == "both" or pixels[1] * pixels[2] > 128**2):
        pytest.skip("on a CPU, FlexAttention has no backward, and takes minutes over a large mask")
    qkv, grad_out = random(*pixels, 3, 12, d, dtype=dtype), random(*pixels, 12, d, dtype=dtype)
    border = "mask" if rival == "flex" else "zeros"
    fused = functools.partial(dilated_attention_packed, border=border, backend="fused")
    reference = functools.partial(dilated_attention_packed, backend="reference")

    def build():
        if rival == "published":  # It gets the layout that it wants, for free.
            planes = qkv.flatten(3).permute(0, 3, 1, 2).contiguous()
            return call_of(published.unfold_attention, [planes], grad_out, passes)
        if rival == "flex":
            return call_of(rivals.flex(*pixels[1:], DEVICE), [qkv], grad_out, passes)
        function = {"fused": fused, "reference": reference, "compiled": rivals.compiled(reference)}
        return call_of(function[rival], [qkv], grad_out, passes)

    def ours():
        return call_of(fused, [qkv], grad_out, passes)

    def check(actual):
        if rival == "published":
            actual[1:] = [grad.permute(0, 2, 3, 1) for grad in actual[1:]]
        assert_same(actual, ours()(), tolerance_of(dtype))

    # The forward reads q, k and v and writes one map. The backward reads four and writes three.
    moved = grad_out.nbytes * (4 if passes == "forward" else 11)
    measure("attention", build, check, ours=ours, moved=moved)
