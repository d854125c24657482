"""The whole ConvNeXt block at the encoder's four stages, against timm's in its faster form."""

import pytest
import torch
from timm.models.convnext import ConvNeXtBlock

from benchmarks import rivals
from benchmarks.calls import assert_same, random, tolerance_of
from benchmarks.shapes import ON_GPU
from benchmarks.timing import DEVICE
from hmstunet.model.convnext import FusedBlock
from hmstunet_kernels import tune


@pytest.mark.parametrize("rival", ["fused", "eager", "compiled"])
@pytest.mark.parametrize("stride", [4, 8, 16, 32])
def test_convnext_block(measure, size, dtype, stride, passes, rival):
    size = size if ON_GPU else size._replace(batch=min(size.batch, 2))  # Or a call takes seconds.
    channels = 24 * stride
    block = ConvNeXtBlock(channels, conv_mlp=rivals.prefers_convolutions(DEVICE), ls_init_value=1)
    block.to(DEVICE, memory_format=torch.channels_last)
    x, grad_out = random(2, *size.at(stride), channels).movedim(4, 2)
    leaves = [x.requires_grad_(), *block.parameters()]

    def build(name=rival):
        module = FusedBlock(block, "auto", checkpointing=False) if name == "fused" else block
        module = rivals.compiled(module) if name == "compiled" else module

        def call():
            autocast = torch.autocast(DEVICE.type, torch.bfloat16, dtype == torch.bfloat16, False)
            with autocast, torch.set_grad_enabled(passes == "both"):
                out = module(x)
            grads = torch.autograd.grad(out, leaves, grad_out) if passes == "both" else ()
            return [out.detach(), *grads]

        if name == "fused" and ON_GPU:
            tune(call)
        return call

    def check(actual):
        assert_same(actual, build("fused")(), max(tolerance_of(dtype), 5e-3))  # cuDNN is TF32.

    measure("convnext_block", build, check, ours=lambda: build("fused"), input=str(size))
