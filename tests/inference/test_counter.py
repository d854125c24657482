import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hmstunet import CrowdCounter
from hmstunet.data.images import Resize
from hmstunet.data.loader import Normalize
from hmstunet.errors import InputError
from hmstunet.inference import counter as counter_module
from tests.toys import crowd_photo, tiny_model


class CellSums(torch.nn.Module):
    """A model whose cells see nothing but themselves, so that tiling must not change its map."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.shapes = set()

    def forward(self, image):
        self.shapes.add(tuple(image.shape[2:]))
        return self.scale * F.avg_pool2d(image[:, :1] ** 2, 8, ceil_mode=True, divisor_override=1)


@pytest.mark.parametrize("size", [(9, 5), (1, 1), (64, 64), (65, 63), (203, 131), (40, 300)])
def test_tiles_count_each_cell_once(size):
    pixels = np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    model = CellSums()
    prediction = CrowdCounter(model, tile=64)(pixels)
    assert model.shapes == {tuple(min(64, -(-side // 8) * 8) for side in size[::-1])}

    image = Normalize(torch.device("cpu"))(torch.from_numpy(pixels)[None])
    expected = model(F.pad(image, (0, -size[0] % 8, 0, -size[1] % 8)))[0, 0].detach()
    np.testing.assert_allclose(prediction.density, expected, rtol=1e-5)
    assert prediction.count == pytest.approx(float(expected.sum()))


def test_tile_0_is_the_model_on_the_whole_photo(weights):
    counter, pixels = CrowdCounter.load(weights, device="cpu", tile=0), np.array(crowd_photo())
    with torch.no_grad():
        expected = counter.model(counter.normalize(torch.from_numpy(pixels)[None]))[0, 0]
    np.testing.assert_allclose(counter(pixels).density, expected, rtol=1e-4, atol=1e-6)


def test_a_file_an_image_and_an_array_count_the_same(weights, tmp_path, monkeypatch):
    counter, photo = CrowdCounter.load(weights, device="cpu"), crowd_photo()
    photo.save(tmp_path / "a.png")
    sources = [tmp_path / "a.png", str(tmp_path / "a.png"), photo, np.asfortranarray(photo)]
    [count] = {counter(source).count for source in sources}
    assert count != pytest.approx(counter(crowd_photo(seed=1)).count, rel=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert counter(photo).count == count
    monkeypatch.setattr(counter_module, "_CPU_BATCH_PIXELS", 1)
    assert counter(photo).count == pytest.approx(count, rel=1e-5)


def test_the_recipes_resize_is_applied():
    prediction = CrowdCounter(CellSums(), tile=64, resize=Resize(min_side=200))(crowd_photo())
    assert (prediction.density.shape, prediction.size) == ((25, 38), (150, 100))
    assert prediction.cell == (4, 4)


def test_counting_leaves_a_training_model_as_it_was():
    model = tiny_model().train()
    model.decoder.eval()
    modes = [module.training for module in model.modules()]
    buffers = [buffer.clone() for buffer in model.buffers()]
    CrowdCounter(model, tile=64)(Image.new("RGB", (9, 5)))
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(list(model.buffers()), buffers, rtol=0, atol=0)


def test_a_bad_tile_is_an_error(weights):
    with pytest.raises(InputError, match=r"multiple of 8.*got 100"):
        CrowdCounter.load(weights, tile=100)


def test_fp32_is_not_tf32_and_the_callers_setting_is_kept(weights):
    conv, counter, seen = torch.backends.cudnn.conv, CrowdCounter.load(weights, device="cpu"), []
    torch.backends.cudnn.allow_tf32 = True  # The default, which conftest.py changes and restores.
    counter.model.register_forward_hook(lambda *_: seen.append(conv.fp32_precision))
    counter(np.zeros((8, 8, 3), np.uint8))
    assert seen == ["ieee"] and conv.fp32_precision == "tf32"
