import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from hmstunet.data.images import open_image
from hmstunet.data.layouts import open_dataset
from hmstunet.errors import InputError
from tests.toys import as_stored, exif, save_photo


def make(root, files):
    """Files by name: a photo where the content is None."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            save_photo(root / name)
        else:
            (root / name).write_text(content, encoding="utf-8")
    return root


def counts(root):
    dataset = open_dataset(root)
    return {s.path.relative_to(root).as_posix(): s.heads for s in dataset.samples("all")}


def labelme(points, size=(None, None), path=""):
    shapes = [{"shape_type": "point", "points": [point]} for point in points]
    return json.dumps(
        {"shapes": shapes, "imagePath": path, "imageWidth": size[0], "imageHeight": size[1]}
    )


def test_a_label_file_pairs_by_stem_whatever_it_holds(tmp_path):
    files = {
        **dict.fromkeys(["a.JPG", "b.png", "c.jpg", "d.jpg"]),
        "a.json": labelme([[3, 4]], path="..\\elsewhere\\b.png"),
        "b.csv": "image,x,y\nother.jpg,3,4\nother.jpg,5,6\n",
        "c.jpg.txt": "",
        "GT_d.txt": "7 8\n",
        "README.txt": "Photos of the fair.",
        "._a.JPG": "what macOS leaves",
    }
    assert counts(make(tmp_path, files)) == {"a.JPG": 1, "b.png": 2, "c.jpg": 0, "d.jpg": 1}


def test_labels_in_folders_of_their_own_stay_in_their_split(tmp_path):
    files = dict.fromkeys(["images/train/1.jpg", "images/valid/1.jpg"])
    make(tmp_path, files | {"labels/train/1.txt": "2 3\n", "labels/valid/1.txt": "2 3\n4 5\n"})
    assert counts(tmp_path) == {"images/train/1.jpg": 1, "images/valid/1.jpg": 2}
    assert list(open_dataset(tmp_path).splits) == ["train", "val"]
    (tmp_path / "labels/valid/1.txt").unlink()
    with pytest.raises(InputError, match=r"valid.1\.jpg: has no labels"):
        counts(tmp_path)


def test_one_table_names_its_photos_by_path_name_or_stem(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café.jpg")
    table = (
        "image,x,y\nC:\\fair\\mon\\1.jpg,3,4\ntue/1.jpg,3,4\ntue/1.jpg,5,6\nCafé,,\ngone.jpg,2,2\n"
    )
    make(tmp_path, dict.fromkeys(["mon/1.jpg", "tue/1.jpg", decomposed]) | {"heads.csv": table})
    assert counts(tmp_path) == {decomposed: 0, "mon/1.jpg": 1, "tue/1.jpg": 2}
    assert [problem.kind for problem in open_dataset(tmp_path).problems] == ["orphaned"]


def test_two_spellings_of_one_photo_in_a_table_add_up(tmp_path):
    make(tmp_path, {"a.jpg": None, "all.csv": "image,x,y\na.jpg,3,4\nA.JPG,5,6\n"})
    assert counts(tmp_path) == {"a.jpg": 2}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.jpg": None, "b.txt": ""}, "a.jpg: has no labels"),
        ({"a.csv": "3,4\n", "a.txt": "5 6\n"}, "a.jpg: is labelled by both"),
        ({"a.png": None, "a.txt": "5 6\n"}, "a.txt: fits both"),
        ({"all.csv": "image,x,y\na.jpg,3,four\n"}, "all.csv, line 2"),
        ({"a.txt": "0.5 0.25\n"}, "give pixels, not fractions"),
        ({"a.txt": "20 140\n" * 10}, "10 of 10 points lie outside a.jpg .*swapped.*resized"),
        ({"a.json": labelme([[3, 4]], (300, 200))}, "300 x 200 photo, but a.jpg is 150 x 100"),
    ],
)
def test_labels_that_cannot_be_trusted_are_an_error(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        counts(make(tmp_path, {"a.jpg": None} | files))


def marked_photo(folder, orientation, head):
    """Saves a black photo with one white pixel. Returns that pixel's centre on the stored photo."""
    upright = Image.new("L", (60, 40))
    upright.putpixel(head, 255)
    stored = as_stored(upright, orientation)
    stored.save(folder / "a.png", exif=exif(orientation))
    return (np.argwhere(np.asarray(stored))[0][::-1] + 0.5).tolist(), stored.size


def assert_on_the_head(folder, frame="auto"):
    [sample] = open_dataset(folder, frame).samples("all")
    assert open_image(sample.path).getpixel(tuple(sample.points[0].astype(int).tolist()))[0] == 255


@pytest.mark.parametrize("orientation", range(2, 9))
def test_points_that_fit_both_frames_need_the_flag(tmp_path, orientation):
    stored, _ = marked_photo(tmp_path, orientation, (25, 7))
    for frame, point in {"stored": stored, "upright": (25.5, 7.5)}.items():
        make(tmp_path, {"a.txt": "{} {}\n".format(*point)})
        assert_on_the_head(tmp_path, frame)
        with pytest.raises(InputError, match="--label-frame"):
            counts(tmp_path)


@pytest.mark.parametrize("orientation", [6, 8])
def test_the_frame_follows_from_the_size_that_a_tool_wrote(tmp_path, orientation):
    stored, stored_size = marked_photo(tmp_path, orientation, (25, 7))
    for point, size in [(stored, stored_size), ([25.5, 7.5], (60, 40))]:
        assert_on_the_head(make(tmp_path, {"a.json": labelme([point], size)}))


def test_points_that_fit_one_frame_only_are_in_that_frame(tmp_path):
    stored, _ = marked_photo(tmp_path, 8, (55, 7))
    for point in (stored, (55.5, 7.5)):
        assert_on_the_head(make(tmp_path, {"a.txt": "{} {}\n".format(*point)}))
