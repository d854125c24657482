"""How many training crops a second the loader cuts from its cache."""

import numpy as np
import pytest

from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize
from hmstunet.data.loader import CropLoader
from hmstunet.data.synthetic import draw_crowd

SIZE, HEADS, PHOTOS = (1024, 768), 500, 96  # about ShanghaiTech A's photos, and past any CPU cache
BATCH, STEPS = 8, 200


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    image, points = draw_crowd(np.random.default_rng(0), SIZE, HEADS)
    paths = [folder / f"{index}.jpg" for index in range(PHOTOS)]
    for path in paths:
        image.save(path)
    return cache_samples([Sample(path, SIZE, points) for path in paths], Resize(), 512, folder)


@pytest.mark.benchmark(group="loader")
@pytest.mark.parametrize("crop", [256, 512])
def test_loader(benchmark, samples, crop):
    loader = CropLoader(samples, crop, BATCH)

    def load():
        return sum(len(batch.images) for [batch] in loader.batches(range(STEPS), [range(BATCH)]))

    crops = benchmark.pedantic(load, rounds=3, warmup_rounds=1)
    assert crops == BATCH * STEPS
    if benchmark.stats:
        benchmark.extra_info["crops_per_second"] = round(crops / benchmark.stats["median"])
