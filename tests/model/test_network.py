import dataclasses

import pytest
import safetensors.torch
import timm
import torch

from hmstunet import DMCountLoss, HMSTUNet
from hmstunet.model import PretrainedWeightsError
from hmstunet_kernels import BackendUnavailableError
from tests.support.accuracy import assert_same_bits, random


def step(model, image, backend="auto", forward=None):
    """The loss and every gradient."""
    points = [torch.tensor([[5.0, 9], [20, 11], [27, 30]])] + [torch.empty(0, 2)] * (len(image) - 1)
    total = DMCountLoss(backend=backend)(
        (model if forward is None else forward)(image), points
    ).total
    return [total, *torch.autograd.grad(total, list(model.parameters()))]


def assert_same_step(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=0, check_dtype=False)
    # A bias that feeds a BatchNorm has the gradient 0, and holds only rounding noise.
    floor = 1e-6 * max(grad.norm() for grad in theirs[1:])
    for a, b in zip(ours[1:], theirs[1:], strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm() + floor


def test_default_has_the_papers_size():
    with torch.device("meta"):
        model = HMSTUNet()
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == 61.9


@pytest.mark.parametrize("size", [(1, 1), (5, 9), (33, 64), (70, 97)], ids=str)
def test_any_image_size(small, size):
    density = small().eval()(torch.randn(1, 3, *size))
    assert density.shape == (1, 1, -(-size[0] // 8), -(-size[1] // 8))
    assert (density >= 0).all() and density.sum() > 0


def test_the_last_row_and_column_are_seen(small):
    image = torch.randn(1, 3, 33, 65, requires_grad=True)
    small().eval()(image).sum().backward()
    assert image.grad[..., -1, -1].abs().sum() > 0


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_a_fused_step_gives_the_references_loss_and_gradients(small, target, kernel_size):
    # Emulated launches are slow, so one case has every block and the other only its own.
    options = {"mdca_kernel_size": kernel_size}
    if target.emulated and kernel_size == 3:
        options |= {"msvit_strides": (), "dcab_strides": (8,)}
    image = random(2, 3, 64, 64, device=target.device)
    fused = small(**options, backend="fused").to(target.device)
    exact = small(**options, backend="reference").to(target.device, torch.float64)
    assert_same_step(step(fused, image, "fused"), step(exact, image.double(), "reference"))


def test_fused_demands_the_kernels(small):
    with pytest.raises(BackendUnavailableError, match="float64"):
        small(backend="fused").double()(torch.randn(1, 3, 32, 32).double())


def test_a_3x3_model_learns_where_the_heads_are(small):
    model, image = small(mdca_kernel_size=3), torch.randn(2, 3, 64, 64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    points, losses = [torch.rand(30, 2) * 32, torch.rand(3, 2) * 64], []
    for _ in range(30):
        optimizer.zero_grad()
        terms = DMCountLoss()(model(image), points)
        terms.total.backward()
        optimizer.step()
        losses.append(terms.transport.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "options",
    [{"msvit_strides": ()}, {"dcab_strides": (16,)}, {"msvit_strides": (8,), "dcab_strides": (8,)}],
    ids=str,
)
def test_ablations_rebuild_from_their_config_and_use_every_parameter(small, options):
    model = small(**options)
    twin = HMSTUNet(**dataclasses.asdict(model.config), backend="reference")
    twin.load_state_dict(model.state_dict())
    image = torch.randn(2, 3, 64, 64)
    assert_same_step(step(model, image), step(twin, image))


def test_checkpointing_changes_no_gradient_and_no_statistic(small):
    plain, lean = small(), small(checkpointing=True)
    image = torch.randn(2, 3, 64, 64)
    assert_same_step(step(lean, image), step(plain, image))
    assert_same_bits(lean.buffers(), plain.buffers())


def test_density_is_fp32_under_autocast(small):
    model, image = small(), torch.randn(2, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        density = model(image)
    density.sum().backward()
    assert density.dtype == torch.float32
    assert (density != density.bfloat16()).any()
    torch.testing.assert_close(density.sum(), model(image).sum(), rtol=0.03, atol=0)


def test_compiles_once_for_every_size(small, compile_once):
    model = small(msvit_strides=(8,), dcab_strides=(16,))
    compiled = compile_once(model)
    for size in [(70, 100), (131, 77)]:
        image = torch.randn(2, 3, *size)
        assert_same_step(step(model, image, forward=compiled), step(model, image))


def test_another_encoder_has_its_widths_rounded_up():
    model = HMSTUNet("resnet10t", decoder_width=8)
    assert model.encoder.widths == [192, 288, 576]
    assert model(torch.randn(2, 3, 40, 40)).shape == (2, 1, 5, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "no_such_net"}, "unknown encoder"),
        ({"encoder": "hf-hub:timm/convnext_atto.d2_in1k"}, "unknown encoder"),
        ({"encoder": "test_vit"}, "must have 8, 16 and 32"),
        ({"encoder": "resnet10t", "checkpointing": True}, "needs a ConvNeXt"),
        ({"mdca_kernel_size": 2}, "must be odd"),
        ({"msvit_strides": (4,)}, "msvit_strides must be among"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        HMSTUNet(**options)


def test_encoder_weights_from_a_local_file(small, tmp_path):
    source, path = timm.create_model("test_convnext"), tmp_path / "encoder.safetensors"
    safetensors.torch.save_file(source.state_dict(), path)
    loaded = small(encoder_weights=path).encoder.backbone.stages_2.blocks[0]
    assert torch.equal(loaded.mlp.fc1.weight, source.stages[2].blocks[0].mlp.fc1.weight)
    with pytest.raises(PretrainedWeightsError, match=r"could not read .*encoder\.safetensors"):
        HMSTUNet("convnext_atto", encoder_weights=path)


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route to host")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    with pytest.raises(
        PretrainedWeightsError, match=r"no route.*--encoder-weights.*--no-pretrained"
    ):
        HMSTUNet("convnext_atto.d2_in1k", pretrained=True)
