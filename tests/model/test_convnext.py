import copy

import pytest
import timm
import torch
from timm.models.convnext import ConvNeXtBlock

from harness.counters import saved_bytes
from hmstunet import CrowdCounter
from hmstunet.model.convnext import FusedBlock, fuse_blocks
from hmstunet.model.layers import relu_then_norm
from hmstunet.training.step import make_optimizer
from tests.support.accuracy import assert_within_rule, random
from tests.toys import crowd_photo, lively_model


def results(block, x, grad):
    x = x.detach().requires_grad_()
    out = block(x)
    return [out, *torch.autograd.grad(out, [x, *block.parameters()], grad)]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("conv_mlp", "act"), [(False, "gelu"), (True, "gelu_tanh")])
def test_gives_timms_output_and_gradients(target, conv_mlp, act, checkpointing):
    theirs = ConvNeXtBlock(16, conv_mlp=conv_mlp, act_layer=act, ls_init_value=0.7).to(
        target.device
    )
    ours = FusedBlock(copy.deepcopy(theirs), "fused", checkpointing)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    x, grad = random(2, 1, 16, 6, 5, device=target.device)
    assert_within_rule(
        results(ours, x, grad),
        results(theirs, x, grad),
        results(theirs.double(), x.double(), grad.double()),
    )


@pytest.mark.parametrize(
    ("channels", "checkpointing", "widths"), [(32, False, 2), (128, False, 6), (128, True, 1)]
)
def test_activations_saved(channels, checkpointing, widths):
    block = ConvNeXtBlock(channels)
    x = torch.randn(1, 16, 16, channels, requires_grad=True).permute(0, 3, 1, 2)
    assert saved_bytes(block, x) // x.nbytes == 12
    assert saved_bytes(FusedBlock(block, "auto", checkpointing), x) // x.nbytes == widths


@pytest.mark.parametrize("options", [{"act_layer": "relu"}, {"use_grn": True}], ids=str)
def test_another_activation_or_convnext_v2_is_left_alone(options):
    assert not fuse_blocks(timm.create_model("convnext_atto", **options), "auto", False)


def test_a_block_that_is_left_alone_can_still_be_checkpointed():
    stage = torch.nn.Sequential(ConvNeXtBlock(16, act_layer="silu", ls_init_value=0.7))
    x, grad = random(2, 1, 16, 6, 5)
    expected = results(stage, x, grad)
    assert fuse_blocks(stage, "auto", checkpointing=True)
    torch.testing.assert_close(results(stage, x, grad), expected)
    assert saved_bytes(stage, x.clone().requires_grad_()) == x.nbytes


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    make_optimizer(model, lr=0.01).step()


def through_data(model):
    for parameter in model.encoder.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        through_data,
        lambda model: model.load_state_dict(lively_model(seed=1, msvit_strides=()).state_dict()),
        lambda model: model.to(torch.float8_e5m2).to(torch.float32),
    ],
    ids=["a fused optimiser", ".data", "load_state_dict", ".to"],
)
def test_counting_between_steps_never_uses_stale_weights(target, change):
    model, photo = lively_model(msvit_strides=()).to(target.device), crowd_photo((32, 32))
    counter = CrowdCounter(model, tile=64)
    before = counter(photo).count
    change(model)
    fresh = lively_model(msvit_strides=(), backend="reference").to(target.device)
    fresh.load_state_dict(model.state_dict())
    assert counter(photo).count == pytest.approx(
        CrowdCounter(fresh, tile=64)(photo).count, rel=1e-4
    )
    assert counter(photo).count != pytest.approx(before, rel=1e-3)


def test_the_fused_batch_norm_keeps_pytorchs_statistics(gpu):
    ours, theirs = (torch.nn.BatchNorm2d(8).to(gpu.device) for _ in range(2))
    for offset in (0, 1000):
        x = random(2, 8, 5, 7, device=gpu.device) + offset
        exact = copy.deepcopy(theirs).double()(x.double().relu())
        assert_within_rule([relu_then_norm(x, ours, "fused")], [theirs(x.relu())], [exact])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
