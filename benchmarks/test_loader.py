"""How many training crops a second the loader cuts from its cache."""

import pytest

from hmstunet.data.augment import Augmentation
from hmstunet.data.loader import CropLoader
from hmstunet.training.config import from_recipe

BATCH, STEPS = 8, 100


@pytest.fixture(scope="module")
def samples(cached_photos):
    return cached_photos((1024, 768), 500, 96)  # About ShanghaiTech A's, and past any CPU cache.


@pytest.mark.parametrize("recipe", ["sha", "shb", "quick"])
def test_loader(measure, samples, recipe):
    config = from_recipe(recipe)
    augmentation = Augmentation(config.rescale, config.jitter, config.blank)
    loader = CropLoader(samples, config.crop, BATCH, augmentation=augmentation)

    def load():
        return sum(len(batch.images) for [batch] in loader.batches(range(STEPS), [range(BATCH)]))

    def check(crops):
        assert crops == BATCH * STEPS

    name = f"{recipe}, {config.crop} px"
    measure("loader", lambda: load, check, replay=False, input=name, items=BATCH * STEPS)
