"""Mixing the kernels alone, and the whole dynamic convolution, in each stage's widest layer.

As in training, the weight is fp32 and the rest runs under autocast. A CPU has no
kernel of ours, so there "fused" is the reference.
"""

import functools

import pytest
import torch

from benchmarks import published, rivals
from benchmarks.calls import assert_same, call_of, random, tolerance_of
from benchmarks.shapes import ON_GPU, STAGES
from benchmarks.timing import DEVICE
from hmstunet_kernels import aggregate_kernels, dynamic_conv2d

OPS = {
    "mixing": (aggregate_kernels, published.broadcast_aggregation),
    "whole": (dynamic_conv2d, published.grouped_dynamic_conv),
}


@pytest.mark.parametrize("rival", ["fused", "published", "reference", "compiled"])
@pytest.mark.parametrize("stride", STAGES)
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("op", OPS)
def test_dynamic_conv(request, measure, size, dtype, op, k, stride, passes, rival):
    if not ON_GPU and request.config.getoption("shapes") != "full":
        pytest.skip("a CPU has no kernel for it")
    (batch, height, width), channels = size.at(stride), STAGES[stride]
    weight = random(4, channels, channels, k, k) / (channels**0.5 * k)
    spatial_gate = random(batch, k, k, dtype=dtype).sigmoid() if k > 1 else None
    channel_gates = random(2, batch, channels, dtype=dtype).sigmoid()
    inputs = [weight, random(batch, 4).softmax(1), spatial_gate, *channel_gates]
    if op == "mixing":
        grad_out = random(batch, *weight.shape[1:], dtype=dtype)
        moved = weight.nbytes * (1 if passes == "forward" else 3)
        moved += grad_out.nbytes * (1 if passes == "forward" else 2)
    else:
        x, grad_out = random(2, batch, height, width, channels, dtype=dtype).movedim(4, 2)
        if rival == "published":
            x, grad_out = x.contiguous(), grad_out.contiguous()
        inputs, moved = [x, *inputs], None
    ours, theirs = OPS[op]
    reference = functools.partial(ours, backend="reference")
    functions = {"fused": ours, "published": theirs, "reference": reference}
    functions["compiled"] = rivals.compiled(reference)

    def build(name=rival):
        autocast = torch.autocast(DEVICE.type, torch.bfloat16, dtype == torch.bfloat16, False)
        return call_of(autocast(functions[name]), inputs, grad_out, passes)

    def check(actual):
        # cuDNN's fp32 convolutions are TF32 by default.
        assert_same(actual, build("fused")(), max(tolerance_of(dtype), 5e-3))

    measure(f"dynamic_conv_{op}_{k}x{k}", build, check, ours=lambda: build("fused"), moved=moved)
