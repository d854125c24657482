import shutil

from PIL import Image

from harness.media import real_data
from hmstunet.data.layouts import open_dataset
from hmstunet.training.config import from_recipe
from hmstunet.training.splits import choose_splits


def unused(dataset, recipe):
    splits = choose_splits([dataset], from_recipe(recipe))
    return [s.path.name for s in dataset.samples("train") if s not in splits.train + splits.val]


def test_a_test_photo_saved_again_is_not_trained_on(crowds, tmp_path):
    root = shutil.copytree(crowds, tmp_path / "photos")
    Image.open(root / "test/crowd_1.png").save(root / "train/again.jpg", quality=70)
    shutil.copy(root / "test/crowd_1.csv", root / "train/again.csv")
    assert unused(open_dataset(root), "quick") == ["again.jpg"]
    assert unused(open_dataset(root), "sha") == []


def test_part_a_has_six():
    dataset = open_dataset(real_data("ShanghaiTech/part_A_final"))
    assert unused(dataset, "quick") == [f"IMG_{n}.jpg" for n in (2, 60, 97, 121, 139, 154)]
