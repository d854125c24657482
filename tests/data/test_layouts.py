import re

import pytest

from harness.media import real_data
from hmstunet.data.layouts import open_dataset
from hmstunet.errors import InputError
from tests import layouts
from tests.toys import save_photo

TWO = {"train": (4, 10), "test": (2, 3)}


def totals(report):
    return {name: (split["images"], split["points"]) for name, split in report["splits"].items()}


@pytest.mark.parametrize(
    ("name", "build", "recipe", "expected"),
    [
        ("part_A_final", layouts.shanghaitech, "sha", TWO),
        ("part_B", lambda root: layouts.shanghaitech(root, "ground-truth"), "shb", TWO),
        ("any", layouts.ucf_cc_50, "ucf-cc-50", {f"fold{n}": (10, 20) for n in range(1, 6)}),
        ("any", lambda root: layouts.qnrf(root / "UCF-QNRF_ECCV18").parent, "qnrf", TWO),
        ("any", layouts.nwpu, "nwpu", {"train": (4, 10), "val": (2, 1), "test": (2, 0)}),
        ("any", layouts.jhu, "jhu", {"train": (4, 10), "val": (2, 1), "test": (2, 5)}),
    ],
)
def test_data_sets_are_recognised(cli, tmp_path, name, build, recipe, expected):
    report = cli("check-data", build(tmp_path / name), "--json").succeeded().json
    assert (report["recipe"], totals(report)) == (recipe, expected)


def test_nwpu_as_its_archives_unpack(tmp_path):
    assert len(open_dataset(layouts.nwpu(tmp_path, "images_part1")).samples("all")) == 8


def test_folds_are_runs_of_ten_photos(tmp_path):
    fold = open_dataset(layouts.ucf_cc_50(tmp_path)).samples("fold2")
    assert [int(sample.path.stem) for sample in fold] == list(range(11, 21))


def test_a_folder_of_data_sets_is_not_guessed_at(tmp_path):
    for part in "AB":
        layouts.shanghaitech(tmp_path / f"part_{part}")
    with pytest.raises(InputError, match=r"several data sets.*part_A.*part_B"):
        open_dataset(tmp_path)


def test_a_missing_label_stops_its_own_split_only(tmp_path):
    (layouts.shanghaitech(tmp_path) / "train_data/ground_truth/GT_IMG_2.mat").unlink()
    dataset = open_dataset(tmp_path)
    assert len(dataset.samples("test")) == 2
    with pytest.raises(InputError, match=r"IMG_2\.jpg: has no label file"):
        dataset.samples("train")


def test_check_data_lists_every_problem(cli, tmp_path):
    root = layouts.qnrf(tmp_path / "data")
    (root / "Train/img_0001_ann.mat").unlink()
    (root / "Train/img_0002.jpg").unlink()
    (root / "Train/img_0003.jpg").write_bytes((root / "Train/img_0003.jpg").read_bytes()[:900])
    save_photo(root / "Test/img_0006.jpg", layouts.SIZE, seed=4, quality=50)
    save_photo(root / "Test/img_0007.jpg", (2, 2))

    outcome = cli("check-data", root, "--draw", tmp_path / "drawn")
    assert outcome.code == 1
    for pattern in (
        r"error \(missing\).*img_0001\.jpg",
        r"warning \(orphaned\).*img_0002_ann\.mat",
        r"error \(unreadable\).*img_0003\.jpg",
        r"warning \(duplicate\).*img_0004\.jpg.*img_0006\.jpg",
        r"warning \(outside\).*2 of 2 points lie outside img_0007\.jpg",
    ):
        assert re.search(pattern, outcome.out), pattern
    assert (tmp_path / "drawn/Train/img_0004.jpg.points.jpg").exists()
    assert cli("check-data", root, "--draw", root / "drawn").failed_with("inside the data folder")


def test_shanghaitech_a_matches_table_1(cli):
    report = cli("check-data", real_data("ShanghaiTech/part_A_final"), "--json").succeeded().json
    sums = [
        sum(split[key] for split in report["splits"].values()) for key in report["splits"]["test"]
    ]
    assert sums == [482, 241_677, 402]
    copies = [p["message"] for p in report["problems"] if p["kind"] == "duplicate"]
    pairs = {"/".join(re.findall(r"IMG_(\d+)", message)) for message in copies}
    assert pairs == {"2/173", "60/40", "97/142", "121/98", "139/82", "154/181"}


def test_ucf_cc_50_matches_table_1():
    samples = open_dataset(real_data("UCF_CC_50")).samples("all")
    assert (len(samples), sum(sample.heads for sample in samples)) == (50, 63_974)
