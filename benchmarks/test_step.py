"""The default model's whole training step, its parts, its memory, and whole-image inference."""

import functools
import gc

import pytest
import torch

from benchmarks import networks, rivals
from benchmarks.calls import assert_same, random, tolerance_of
from benchmarks.shapes import ON_GPU, Images, crowd
from benchmarks.timing import DEVICE
from harness.counters import saved_bytes
from hmstunet.data.loader import Batch, CropLoader, Normalize
from hmstunet.errors import is_out_of_memory

PARTS = ["encoder", "msvit", "dcab", "decoder", "loss", "optimiser", "network"]


@pytest.fixture(autouse=True)
def _keep_quick_quick(request, rival):
    if ON_GPU or request.config.getoption("shapes") != "quick":
        return
    if rival == "compiled":
        pytest.skip("compiling the whole model for a CPU takes many minutes")
    if rival in ("reference", "checkpointing"):
        pytest.skip("our other builds are in the longer sets")


def autocast(rival, dtype):
    return torch.autocast(DEVICE.type, torch.bfloat16, networks.uses_bf16(rival, dtype))


def images_of(size):
    torch.manual_seed(1)
    return random(*size, 3).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def load(cached_photos, crops):
    """Cuts one batch, as the loader does in each step. It is always the same one."""
    photos = cached_photos(
        (crops.width + 64, crops.height + 64), len(crowd(crops)[0]) // crops.batch, 8
    )
    return functools.partial(CropLoader(photos, crops.width, crops.batch).batch, 0)


@pytest.fixture(scope="module")
def first_loss(load):
    images, points, offsets = load().to(DEVICE)
    with torch.no_grad():
        density = networks.network("fused")(Normalize(DEVICE)(images))
        return networks.loss_of("fused", 0)(density, points, offsets).total


@pytest.mark.parametrize("rival", networks.OPTIONS)
def test_whole_step(measure, crops, dtype, load, first_loss, rival):
    def build(name=rival):
        step = networks.training_step(name, networks.network(name), dtype, load())
        return lambda: [step(load())]

    def check(loss):
        assert_same(loss, [first_loss], max(tolerance_of(dtype), 5e-3))

    rounds = 3 if crops.width > 1024 else 5 if crops.width < 512 else 7
    options = {"ours": lambda: build("fused"), "replay": False, "rounds": rounds}
    measure("step", build, check, **options, passes="both")


@pytest.mark.parametrize("rival", ["fused", "published", "eager", "compiled"])
def test_inference(measure, crops, dtype, rival):
    images = images_of(crops)

    def build(name=rival):
        model = networks.network(name).eval()
        model = rivals.compiled(model, inference=True) if name == "compiled" else model
        return torch.no_grad()(autocast(name, dtype)(lambda: [model(images)]))

    def check(density):
        assert_same(density, build("fused")(), max(tolerance_of(dtype), 5e-3))

    measure("inference", build, check, ours=lambda: build("fused"), passes="forward")


def part_of(model, part, images):
    """A function that gives the part's outputs, from inputs that the rest has made."""
    if part in ("network", "encoder"):
        return lambda: [model(images)] if part == "network" else model.encoder(images)
    with torch.no_grad():
        features = model.encoder(images)
        if part == "decoder":
            features = [stage(x) for stage, x in zip(model.stages, features, strict=True)]
    features = [x.requires_grad_() for x in features]
    if part == "decoder":
        return lambda: [model.head(model.decoder(features))]
    return lambda: [
        stage.branches[part](x) for stage, x in zip(model.stages, features, strict=True)
    ]


@pytest.mark.parametrize("rival", ["fused", "published"])
@pytest.mark.parametrize("part", PARTS)
def test_part(request, measure, dtype, part, rival):
    if request.config.getoption("shapes") in ("quick", "large"):
        pytest.skip("the parts are in the longer sets")
    size = Images(8 if ON_GPU else 1, 512, 512)
    points, offsets = crowd(size)

    def build(rival=rival):
        model = networks.network(rival)
        if part == "optimiser":
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer = networks.optimizer_of(rival, model)
            return lambda: optimizer.step() or [next(model.parameters())]
        if part == "loss":
            loss = networks.loss_of(rival, int(offsets.diff().max()))
            density = random(*size.at(8)).abs()[:, None].requires_grad_()
            return lambda: torch.autograd.grad(loss(density, points, offsets).total, density)
        with autocast(rival, dtype):
            forward = autocast(rival, dtype)(part_of(model, part, images_of(size)))

        def both():
            model.zero_grad()
            outputs = forward()
            torch.autograd.backward(outputs, [output.detach() for output in outputs])
            return outputs

        return both

    def check(outputs):  # The whole step's benchmark compares the answers.
        assert all(output.isfinite().all() for output in outputs)

    measure(
        f"part_{part}", build, check, ours=lambda: build("fused"), replay=False, input=str(size)
    )


@pytest.mark.parametrize("rival", ["published", "eager", "fused", "checkpointing"])
def test_bytes_saved_for_backward(record, rival):
    size = Images(2, 512, 512)
    saved = saved_bytes(networks.network(rival), images_of(size))
    assert saved > 0
    record("saved", input=str(size), dtype="float32", saved_bytes=saved)


@pytest.mark.skipif(not ON_GPU, reason="a CPU would take an hour over crops that fill its memory")
@pytest.mark.parametrize("rival", ["published", "eager", "fused", "checkpointing"])
def test_largest_crop(request, record, dtype, rival):
    if request.config.getoption("shapes") != "full":
        pytest.skip("the search is in the full set")

    def fits(side):
        size = Images(1, side, side)
        batch = Batch(
            torch.zeros(*size, 3, dtype=torch.uint8), *(x.cpu() for x in crowd(size, 500))
        )
        try:
            networks.training_step(rival, networks.network(rival), dtype, batch)(batch).item()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    side = 0
    for more in (8192, 4096, 2048, 1024, 512, 256):
        side += more * fits(side + more)
        gc.collect()
        torch.cuda.empty_cache()
    assert side > 0
    record("largest_crop", side=side)
