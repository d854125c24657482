import json

import numpy as np
import pytest
from scipy.io import savemat

from harness.media import real_data
from hmstunet.data.formats.source import Source
from hmstunet.data.labels import read_labels, read_marks
from hmstunet.errors import InputError

POINTS = [[10.0, 20.0], [30.5, 5.0]]


def points_of(path):
    return [labels.points.tolist() for labels in read_labels(path)]


def write_json(tmp_path, content):
    (tmp_path / "a.json").write_text(json.dumps(content))
    return tmp_path / "a.json"


def labelme(*shapes):
    return {"shapes": [{"shape_type": kind, "points": points} for kind, points in shapes]}


def coco(*annotations, categories=({"id": 1, "name": "a"},)):
    return {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 7, "category_id": 1} | each for each in annotations],
        "categories": categories,
    }


@pytest.mark.parametrize("points", [POINTS, POINTS[:1], []])
def test_arrays(tmp_path, points):
    np.save(tmp_path / "a.npy", points)
    savemat(tmp_path / "a.mat", {"anything": points})
    assert points_of(tmp_path / "a.npy") == points_of(tmp_path / "a.mat") == [points]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((40, 60)), r"N x 2 .* got \(40, 60\)"),
        (np.array([[1, np.nan]]), "not finite"),
        (np.array([{}, {}]), "cannot be read"),
    ],
)
def test_other_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=f"a.npy: .*{message}"):
        read_labels(tmp_path / "a.npy")


@pytest.mark.parametrize("suffix", ["npy", "mat", "json", "xml"])
def test_a_damaged_file_is_named_and_so_is_an_empty_one(tmp_path, suffix):
    (path := tmp_path / f"a.{suffix}").write_text("<{ not a label file")
    with pytest.raises(InputError, match=f"a.{suffix}"):
        read_labels(path)
    path.write_text("")
    with pytest.raises(InputError, match="has no bytes"):
        read_labels(path)


def test_labelme_gives_its_points_or_else_its_centres(tmp_path):
    box, circle = ("rectangle", [[14, 24], [6, 16]]), ("circle", [[30.5, 5], [33, 5]])
    assert points_of(write_json(tmp_path, labelme(box, circle))) == [POINTS]
    [labels] = read_labels(write_json(tmp_path, labelme(box, ("point", [[1, 2]]))))
    assert (labels.points.tolist(), labels.ignored) == ([[1, 2]], 1)
    with pytest.raises(InputError, match="no points or boxes"):
        read_labels(write_json(tmp_path, labelme(("polygon", [[0, 0], [5, 0], [5, 5]]))))


def test_cvat(tmp_path):
    (tmp_path / "a.xml").write_text(
        '<annotations><image name="a.jpg" width="50" height="40">'
        '<points label="head" points="10,20;30.5,5"/><tag label="day"/></image>'
        '<image name="b.jpg"><box xtl="6" ytl="16" xbr="14" ybr="24"/></image>'
        '<image name="c.jpg"/></annotations>'
    )
    assert points_of(tmp_path / "a.xml") == [POINTS, POINTS[:1], []]


def test_coco_keypoints_and_boxes(tmp_path):
    keypoints = {"keypoints": [0, 0, 0, 10, 20, 1, 30.5, 5, 2], "bbox": [0, 0, 2, 2]}
    box = {"keypoints": [0, 0, 0], "bbox": [6, 16, 8, 8]}
    crowd = {"iscrowd": 1, "bbox": [0, 0, 9, 9]}
    assert points_of(write_json(tmp_path, coco(keypoints))) == [POINTS, []]
    assert points_of(write_json(tmp_path, coco(box, crowd))) == [POINTS[:1], []]
    pose = [{"id": 1, "name": "person", "keypoints": ["knee", "neck", "head_top"]}]
    assert points_of(write_json(tmp_path, coco(keypoints, categories=pose))) == [POINTS[1:], []]


def test_coco_counts_only_people(tmp_path):
    boxes = {"bbox": [6, 16, 8, 8]}, {"bbox": [0, 0, 2, 2], "category_id": 2}
    categories = [{"id": 1, "name": "Person"}, {"id": 2, "name": "car"}]
    assert points_of(write_json(tmp_path, coco(*boxes, categories=categories))) == [POINTS[:1], []]
    categories[0]["name"] = "adult"
    with pytest.raises(InputError, match=r"classes 'adult', 'car'.*--label-class"):
        read_labels(write_json(tmp_path, coco(*boxes, categories=categories)))


def test_the_tools_own_sample_files():
    folder = real_data("formats")

    def of_every_class(name):
        found = read_marks(Source(folder / name))
        return [marks.heads(folder, marks.class_names()).points.tolist() for marks in found]

    assert of_every_class("labelme.json") == [[[345, 174]]]
    assert of_every_class("cvat_task.xml") == [[[2, 3]], [[1, 2], [3, 4], [5, 6]]]
    assert of_every_class("coco_keypoints.json") == [[[0, 2], [4, 1]]]
    assert len(points_of(folder / "qnrf_img_0001_ann.mat")[0]) > 400
