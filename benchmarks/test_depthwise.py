"""ConvNeXt's depthwise 7 x 7 and LayerNorm at the encoder's four stages."""

import functools

import pytest

from benchmarks import rivals
from benchmarks.calls import assert_same, call_of, random, tolerance_of
from hmstunet_kernels import depthwise_conv_norm


@pytest.mark.parametrize("rival", ["fused", "reference", "compiled"])
@pytest.mark.parametrize("stride", [4, 8, 16, 32])
def test_depthwise(measure, size, dtype, stride, passes, rival):
    channels = 24 * stride
    x, grad_out = random(2, *size.at(stride), channels, dtype=dtype)
    inputs = [x, random(channels, 1, 7, 7) / 7, *random(3, channels)]

    def build(name=rival):
        backend = "fused" if name == "fused" else "reference"
        function = functools.partial(depthwise_conv_norm, backend=backend)
        function = rivals.compiled(function) if name == "compiled" else function
        return call_of(function, inputs, grad_out, passes)

    def check(actual):
        assert_same(actual, build("fused")(), max(tolerance_of(dtype), 5e-3))  # cuDNN is TF32.

    moved = x.nbytes * (2 if passes == "forward" else 5)
    measure("depthwise", build, check, ours=lambda: build("fused"), moved=moved)
