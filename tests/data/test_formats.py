"""One rule for classes, frames and doubles, in every format."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from hmstunet.data import pairing
from hmstunet.data.layouts import open_dataset
from hmstunet.errors import InputError
from tests import layouts
from tests.data import exports
from tests.data.exports import SIZE, TOOLS
from tests.toys import exif, save_photo

HEADS = [[20, 30], [60, 24], [100, 72]]
every_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.__name__)


def marks(name, points=HEADS):
    return [(name, x, y) for x, y in points]


def heads_in(folder, split="all", **options):
    samples = open_dataset(folder, **options).samples(split)
    return [np.round(sample.points, 2).tolist() for sample in samples]


@pytest.fixture
def folder(tmp_path):
    save_photo(tmp_path / "a.jpg", SIZE)
    return tmp_path


@every_tool
@pytest.mark.parametrize(
    ("counted", "others"), [("Head", ["person", "car"]), ("pedestrian", ["car"]), ("fan", [])]
)
def test_head_else_person_else_the_only_class(folder, tool, counted, others):
    tool(folder, marks(counted) + [(name, 50, 50) for name in others])
    assert heads_in(folder) == [HEADS]


def test_a_class_typed_in_several_ways(folder):
    names = ["head", "Head.", " HEAD ", "\uff48\uff45\uff41\uff44"]
    exports.labelme(folder, [(name, 20 + 10 * i, 30) for i, name in enumerate(names)])
    assert heads_in(folder) == [[[20, 30], [30, 30], [40, 30], [50, 30]]]


@every_tool
def test_other_classes_are_listed_and_can_be_named(cli, folder, tool):
    tool(folder, marks("adult", HEADS[:2]) + marks("child", HEADS[2:]) + [("car", 50, 50)])
    assert cli("check-data", folder).failed_with("'adult', 'car', 'child'", "--label-class")
    assert cli("check-data", folder, "--label-class", "adlut").failed_with("no class 'adlut'")
    assert heads_in(folder, classes="Adult,ch*") == [HEADS]


@every_tool
def test_the_class_is_chosen_for_the_whole_data_set(tmp_path, tool):
    for split, name in (("train", "person"), ("valid", "car")):
        save_photo(tmp_path / split / "a.jpg", SIZE)
        tool(tmp_path / split, marks(name))
    assert (heads_in(tmp_path, "train"), heads_in(tmp_path, "val")) == ([HEADS], [[]])


@pytest.mark.parametrize("tool", [exports.labelme, exports.cvat, exports.coco, exports.voc])
def test_exports_that_mark_no_head_at_all_are_an_error(folder, tool):
    tool(folder, [])
    with pytest.raises(InputError, match="no photo has a head"):
        heads_in(folder)


def test_a_table_of_totals_is_an_error_and_an_empty_text_file_is_nobody(folder):
    (folder / "totals.csv").write_text("image,x,y,count\na.jpg,,,31\n")
    with pytest.raises(InputError, match="no photo has a head"):
        heads_in(folder)
    (folder / "totals.csv").rename(folder / "a.txt").write_text("")
    assert heads_in(folder) == [[]]


@pytest.mark.parametrize("box", [[0, 0, 0, 0], None, [], [None] * 4])
def test_a_null_coco_box_is_no_head(folder, box):
    exports.coco(folder, marks("head"))
    content = json.loads((folder / "coco.json").read_text())
    content["annotations"].append({"image_id": 0, "category_id": 0, "bbox": box})
    (folder / "coco.json").write_text(json.dumps(content))
    assert heads_in(folder) == [HEADS]


@pytest.mark.parametrize("tool", [exports.coco, exports.label_studio, exports.table])
def test_two_annotators_are_ambiguous(folder, tool):
    tool(folder, marks("head"), copies=2)
    assert [p.kind for p in open_dataset(folder).problems if p.fatal] == ["ambiguous"]


def test_a_folder_reached_by_two_links_counts_once(tmp_path):
    save_photo(tmp_path / "real/a.jpg", SIZE)
    exports.labelme(tmp_path / "real", marks("head"))
    (data := tmp_path / "data").mkdir()
    for name in ("first", "second"):
        (data / name).symlink_to(tmp_path / "real")
    assert heads_in(data) == [HEADS]
    assert [s.path.parent.name for s in open_dataset(tmp_path).samples("all")] == ["real"]


@pytest.mark.parametrize("tool", [exports.cvat, exports.coco, exports.voc, exports.yolo])
@pytest.mark.parametrize(("orientation", "size"), [(3, SIZE), (2, SIZE), (6, (120, 120))])
def test_a_turn_that_keeps_the_size_needs_the_flag(tmp_path, tool, orientation, size):
    save_photo(tmp_path / "a.jpg", size, exif=exif(orientation))
    tool(tmp_path, marks("head"), size)
    with pytest.raises(InputError, match="--label-frame"):
        heads_in(tmp_path)
    first = {3: [140, 90], 2: [140, 30], 6: [90, 20]}[orientation]
    assert heads_in(tmp_path, frame="stored")[0][0] == first
    assert heads_in(tmp_path, frame="upright") == [HEADS]


@pytest.mark.parametrize("tool", [exports.labelme, exports.label_studio])
def test_tools_that_always_turn_the_photo_need_no_flag(tmp_path, tool):
    save_photo(tmp_path / "a.jpg", SIZE, exif=exif(3))
    tool(tmp_path, marks("head"))
    assert heads_in(tmp_path) == [HEADS]


def test_own_photos_in_a_public_layout_do_not_inherit_its_frame(tmp_path, monkeypatch):
    save_photo(layouts.qnrf(tmp_path) / "Train/img_0001.jpg", layouts.SIZE, exif=exif(3))
    with pytest.raises(InputError, match="--label-frame"):
        heads_in(tmp_path, "train")
    monkeypatch.setattr(
        "hmstunet.data.layouts._PUBLISHED_IMAGES", {"qnrf": {"train": 4, "test": 2}}
    )
    np.testing.assert_allclose(
        heads_in(tmp_path, "train")[0], layouts.SIZE - layouts.heads(1), atol=0.01
    )


@pytest.mark.parametrize(("name", "rows"), [("a.tif", 1), ("a.png", 3)])
def test_imagejs_inches_are_refused(tmp_path, name, rows):
    Image.new("L", (800, 600)).save(tmp_path / name, dpi=(96, 96))
    (tmp_path / "a.csv").write_text(" ,X,Y\n" + "1,0.833,1.250\n" * rows)
    with pytest.raises(InputError, match="inches"):
        heads_in(tmp_path)


def as_cell(value):
    cell = np.empty((1, 1), object)
    cell[0, 0] = value
    return cell


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", np.c_[HEADS, [9, 9, 9]]),
        ("a.mat", {"image_info": {"number": 3, "location": HEADS}}),
        ("a.mat", {"image_info": as_cell({"location": HEADS, "number": 3})}),
        ("a.mat", {"image_info": as_cell(np.array(HEADS))}),
        ("a.json", {"img_id": "a.jpg", "human_num": 3, "points": HEADS, "boxes": [[0, 0, 9, 9]]}),
        ("a.json", {"human_num": 3, "points": [{"x": x, "y": y} for x, y in HEADS], "boxes": []}),
    ],
)
def test_the_public_sets_own_forms(folder, name, content):
    save = {"a.npy": np.save, "a.mat": savemat, "a.json": lambda p, c: p.write_text(json.dumps(c))}
    save[name](folder / name, content)
    assert heads_in(folder) == [HEADS]


def test_mall_as_downloaded(tmp_path):
    frames = np.empty((1, 2), object)
    for index, points in enumerate((HEADS, HEADS[:1])):
        save_photo(tmp_path / f"frames/seq_{index + 1:06}.jpg", SIZE)
        frames[0, index] = {"loc": points}
    savemat(tmp_path / "mall_gt.mat", {"frame": frames, "count": [[3], [1]]})
    savemat(tmp_path / "mall_feat.mat", {"x": np.ones((2, 30))})
    savemat(tmp_path / "perspective_roi.mat", {"pMapN": np.ones((4, 4)), "roi": {"mask": 1}})
    assert heads_in(tmp_path) == [HEADS, HEADS[:1]] and not open_dataset(tmp_path).problems


def test_nwpu_with_only_its_json(tmp_path):
    for split, number in (("train", 1), ("val", 2), ("test", 3)):
        save_photo(tmp_path / f"images_part1/{number:04}.jpg", SIZE)
        (tmp_path / f"{split}.txt").write_text(f"{number:04} 1 1\n")
    (tmp_path / "jsons").mkdir()
    for name in ("0001", "0002"):
        (tmp_path / f"jsons/{name}.json").write_text(json.dumps({"human_num": 3, "points": HEADS}))
    assert heads_in(tmp_path, "val") == [HEADS]
    assert open_dataset(tmp_path).samples("test")[0].points is None


def test_a_cvat_project_with_subsets_and_skeletons(tmp_path):
    joints = '<points label="knee" points="9,9"/><points label="head" points="60,24"/>'
    shapes = {
        "Train": '<points label="head" points="20,30"/>',
        "Test": f'<skeleton label="head">{joints}</skeleton>',
    }
    for subset in shapes:
        save_photo(tmp_path / f"images/{subset}/a.jpg", SIZE)
    images = "".join(f'<image name="a.jpg" subset="{s}">{xml}</image>' for s, xml in shapes.items())
    (tmp_path / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    assert (heads_in(tmp_path, "train"), heads_in(tmp_path, "test")) == ([HEADS[:1]], [HEADS[1:2]])


@pytest.mark.parametrize(("name", "text"), [("a.json", '{"regions": []}'), ("a.xml", "<Markers/>")])
def test_any_other_file_gets_the_list_of_formats(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=r"none of the formats.*YOLO.*LabelMe.*Pascal VOC"):
        heads_in(folder)


def test_pairing_visits_each_photo_a_few_times_however_many_share_its_name(tmp_path, monkeypatch):
    visits, grouped = [], pairing._grouped
    monkeypatch.setattr(
        pairing, "_grouped", lambda p, key: visits.append(len(p)) or grouped(p, key)
    )
    photos = [tmp_path / f"images/cam{n}/frame.jpg" for n in range(500)]
    index = pairing.PhotoIndex(photos, lambda path: None)
    for n, photo in enumerate(photos):
        assert index.namesakes(tmp_path / f"labels/cam{n}/frame.txt") == [photo]
        assert index.called(f"cam{n}/frame.jpg", tmp_path / "all.csv") == [photo]
    assert sum(visits) <= len(photos) * (len(tmp_path.parts) + 6)
