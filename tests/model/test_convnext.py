import copy

import pytest
import timm
import torch
from timm.models.convnext import ConvNeXtBlock

from harness.counters import saved_bytes
from hmstunet.model.convnext import LeanBlock, make_lean
from tests.support.accuracy import assert_within_rule, random


def results(block, x, grad):
    x = x.detach().requires_grad_()
    out = block(x)
    return [out, *torch.autograd.grad(out, [x, *block.parameters()], grad)]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("conv_mlp", [False, True])
def test_gives_timms_output_and_gradients(target, conv_mlp, checkpointing):
    theirs = ConvNeXtBlock(16, conv_mlp=conv_mlp, ls_init_value=0.7).to(target.device)
    ours = LeanBlock(copy.deepcopy(theirs), "fused", checkpointing)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    x, grad = random(2, 1, 16, 6, 5, device=target.device)
    assert_within_rule(
        results(ours, x, grad),
        results(theirs, x, grad),
        results(theirs.double(), x.double(), grad.double()),
    )


@pytest.mark.parametrize(("checkpointing", "widths"), [(False, 6), (True, 1)])
def test_activations_saved(checkpointing, widths):
    block, x = ConvNeXtBlock(32), torch.randn(1, 16, 16, 32, requires_grad=True).permute(0, 3, 1, 2)
    assert saved_bytes(block, x) // x.nbytes == 12
    assert saved_bytes(LeanBlock(block, "auto", checkpointing), x) // x.nbytes == widths


@pytest.mark.parametrize(("backend", "convolutions"), [("fused", 2), ("reference", 3)])
def test_no_matmul_runs_twice(backend, convolutions):
    block, x = ConvNeXtBlock(8), torch.randn(1, 8, 4, 4, requires_grad=True)
    with torch.profiler.profile() as profile:
        LeanBlock(block, backend, False)(x).sum().backward()
    assert sum(event.name == "aten::_convolution" for event in profile.events()) == convolutions


def test_convnext_v2_is_left_alone():
    assert not make_lean(timm.create_model("convnextv2_atto"), "auto", False)
