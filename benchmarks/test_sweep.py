"""Each launch setting of sweep.py, on a GPU. A setting that beats the rule should become it."""

import functools

import pytest

from benchmarks import sweep
from benchmarks.calls import PASSES, assert_same, call_of, random, tolerance_of
from benchmarks.shapes import ON_GPU, STAGES, crowd
from hmstunet_kernels import depthwise_conv_norm, dilated_attention_packed, sinkhorn

pytestmark = pytest.mark.skipif(not ON_GPU, reason="these settings are the GPU kernels'")


def try_setting(measure, op, setting, call, tolerance):
    expected = call()
    with sweep.applied(op, setting):
        measure(f"sweep_{op}", lambda: call, lambda got: assert_same(got, expected, tolerance))


@pytest.mark.parametrize("rival", sweep.settings()["attention"])
@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("stride", [8, 32])
def test_attention_tiling(measure, size, dtype, stride, passes, rival):
    qkv = random(*size.at(stride), 3, 12, STAGES[stride] // 12, dtype=dtype)
    call = call_of(dilated_attention_packed, [qkv], qkv[:, :, :, 0].contiguous(), passes)
    try_setting(measure, "attention", rival, call, tolerance_of(dtype))


@pytest.mark.parametrize("rival", sweep.settings()["sinkhorn"])
def test_sinkhorn_blocks(measure, size, rival):
    call = functools.partial(sinkhorn, random(*size.at(8)).abs(), *crowd(size))
    try_setting(measure, "sinkhorn", rival, call, 1e-3)


@pytest.mark.parametrize("rival", sweep.settings()["depthwise"])
def test_depthwise_programs(measure, size, dtype, rival):
    x, grad_out = random(2, *size.at(16), 384, dtype=dtype)
    inputs = [x, random(384, 1, 7, 7), *random(3, 384)]
    call = call_of(
        functools.partial(depthwise_conv_norm, backend="fused"), inputs, grad_out, "both"
    )
    try_setting(measure, "depthwise", rival, call, tolerance_of(dtype))
