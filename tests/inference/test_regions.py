import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hmstunet.errors import InputError
from hmstunet.inference.counter import Prediction
from hmstunet.inference.regions import Regions

WIDTH, HEIGHT = 203, 131


def prediction_of(density, size=(WIDTH, HEIGHT)):
    return Prediction(float(density.sum(dtype=float)), density.astype(np.float32), size, (8, 8))


RANDOM = prediction_of(np.random.default_rng(0).random((17, 26), np.float32))
ONE_PER_PIXEL = prediction_of(np.full((16, 24), 64), (192, 128))


def labelme(tmp_path, shapes, size=(WIDTH, HEIGHT)):
    shapes = [
        {"label": name, "shape_type": kind, "points": points} for name, kind, points in shapes
    ]
    content = {"shapes": shapes, "imageWidth": size[0], "imageHeight": size[1]}
    (tmp_path / "regions.json").write_text(json.dumps(content))
    return Regions([tmp_path / "regions.json"])


@pytest.mark.parametrize("short_by", [0, 1])
@pytest.mark.parametrize("centre", [(101, 65), (77.3, 12.9), (1, 1), (33, 33)])
def test_polygons_that_tile_the_photo_sum_to_its_total(tmp_path, centre, short_by):
    right, bottom = WIDTH - short_by, HEIGHT - short_by
    corners = [(0, 0), (right, 0), (right, bottom), (0, bottom)]
    shapes = [(str(i), "polygon", [corners[i - 1], corners[i], centre]) for i in range(4)]
    assert sum(labelme(tmp_path, shapes)(RANDOM).values()) == pytest.approx(RANDOM.count, rel=1e-6)


def test_shapes_have_their_areas_and_scale_with_the_photo(tmp_path):
    shapes = [
        ("stage", "rectangle", [(100, 60), (20, 20)]),
        ("stage", "rectangle", [(60, 20), (140, 60)]),
        ("pond", "circle", [(200, 130), (280, 130)]),
        ("corner", "polygon", [(0, 0), (200, 0), (0, 160)]),
        ("somebody", "point", [(5, 5)]),
    ]
    areas = {"stage": 60 * 20, "pond": np.pi * 40**2, "corner": 100 * 80 / 2}
    assert labelme(tmp_path, shapes, (384, 256))(ONE_PER_PIXEL) == pytest.approx(areas, rel=0.01)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("gate.png", "1"), ("gate.png", "P"), ("gate.png", "RGBA"), ("gate.jpg", "L")],
)
def test_a_mask_however_saved(tmp_path, name, mode):
    mask = Image.new("L", ONE_PER_PIXEL.size)
    ImageDraw.Draw(mask).rectangle((10, 20, 69, 49), fill=255)
    mask.convert(mode).save(tmp_path / name)
    assert Regions([tmp_path / name])(ONE_PER_PIXEL) == {"gate": 60 * 30}


def test_each_value_of_a_mask_is_a_region(tmp_path):
    values = np.ones((HEIGHT, WIDTH), np.uint8)
    values[:, 77:], values[51:, 100:] = 2, 3
    Image.fromarray(values).save(tmp_path / "zone.png")
    counts = Regions([tmp_path / "zone.png"])(RANDOM)
    assert list(counts) == ["zone:1", "zone:2", "zone:3"]
    assert sum(counts.values()) == pytest.approx(RANDOM.count, rel=1e-6)


def test_what_marks_no_region_is_refused(tmp_path):
    Image.new("L", (9, 9)).save(tmp_path / "black.png")
    Image.linear_gradient("L").save(tmp_path / "photo.png")
    for name, message in {"black.png": "all black", "photo.png": "256 colours"}.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            Regions([tmp_path / name])
    with pytest.raises(InputError, match="has no polygon"):
        labelme(tmp_path, [("a", "line", [(0, 0), (5, 5)])])
    with pytest.raises(InputError, match=r"is 203 x 131, but .* drawn on 131 x 203"):
        labelme(tmp_path, [("a", "rectangle", [(0, 0), (5, 5)])], (HEIGHT, WIDTH))(RANDOM)


@pytest.mark.parametrize("side", [1, 5])
def test_small_regions_of_a_mask_are_kept(tmp_path, side):
    mask = np.zeros((400, 400, 3), np.uint8)
    mask[:200] = 255
    for index, colour in enumerate([(255, 0, 0), (0, 255, 0), (0, 0, 255)]):
        mask[300 : 300 + side, 50 * index : 50 * index + side] = colour
    Image.fromarray(mask).save(tmp_path / "zones.png")
    assert len(Regions([tmp_path / "zones.png"]).names) == 4
