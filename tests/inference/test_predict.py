import csv
import os

import numpy as np
import pytest
from PIL import Image

from hmstunet import CrowdCounter
from hmstunet.inference.counter import Prediction
from hmstunet.inference.pictures import heat_map
from tests import layouts
from tests.toys import save_photo


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_photos_and_folders(cli, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.jpg", "in/a.JPG", "in/a.png", "in/more/A.jpg", "in/群衆.webp"]
    for seed, name in enumerate(names):
        save_photo(tmp_path / name, seed=seed)
    (tmp_path / "in/notes.txt").write_text("not a photo")
    outcome = cli("predict", names[0], "in", "--weights", weights, "--out", "in/out", "--json")

    counter = CrowdCounter.load(weights)
    assert outcome.succeeded().lines == [{"path": n, "count": counter(n).count} for n in names]
    table = rows(tmp_path / "in/out/counts.csv")
    assert [row["path"] for row in table] == ["'=1+1.jpg", *names[1:]]
    assert len({row["heatmap"].lower() for row in table}) == len(names)
    for row in table:
        stem = row["heatmap"].lstrip("'").removesuffix(".heatmap.jpg")
        assert Image.open(f"in/out/{stem}.heatmap.jpg").size == (150, 100)
        total = np.load(f"in/out/{stem}.density.npy").sum()
        assert total == pytest.approx(float(row["count"]), abs=1e-3)
    assert cli("predict", "in", "--weights", weights, "--json").lines == outcome.lines[1:]


def test_no_input_is_overwritten(cli, weights, tmp_path):
    photos = [save_photo(tmp_path / name) for name in ("a.jpg", "a.heatmap.jpg")]
    before = [photo.read_bytes() for photo in photos]
    cli("predict", *photos, "--weights", weights, "--out", tmp_path).succeeded()
    assert [photo.read_bytes() for photo in photos] == before
    assert rows(tmp_path / "counts.csv")[0]["heatmap"] == "a-2.heatmap.jpg"


def test_a_broken_file_is_named_and_the_rest_are_counted(cli, weights, tmp_path):
    (tmp_path / "1.jpg").write_bytes(save_photo(tmp_path / "2.jpg").read_bytes()[:900])
    save_photo(tmp_path / "3.png", (9, 5))
    outcome = cli("predict", tmp_path, "--weights", weights, "--out", tmp_path / "out", "--json")
    assert outcome.failed_with("1.jpg", "truncated")
    assert [os.path.basename(line["path"]) for line in outcome.lines] == ["2.jpg", "3.png"]
    assert len(rows(tmp_path / "out/counts.csv")) == 2


def test_regions_are_printed_and_saved(cli, weights, tmp_path):
    save_photo(tmp_path / "a.jpg")
    left = np.tile(np.arange(150) < 61, (100, 1))
    for name, mask in {"left": left, "count": ~left}.items():
        Image.fromarray(mask).save(tmp_path / f"{name}.png")
    masks = ["--regions", tmp_path / "left.png", "--regions", tmp_path / "count.png"]
    result = cli(
        "predict", tmp_path, "--weights", weights, *masks, "--out", tmp_path, "--json"
    ).json
    assert sum(result["regions"].values()) == pytest.approx(result["count"])
    [row] = rows(tmp_path / "counts.csv")
    assert float(row["region count"]) == pytest.approx(result["regions"]["count"], abs=1e-3)


def test_the_heat_map_lies_on_its_cell():
    density = np.zeros((12, 13), np.float32)
    density[9, 11] = 1
    picture = heat_map(Image.new("RGB", (97, 89)), Prediction(1, density, (97, 89), (8, 8)))
    ys, xs = np.asarray(picture).any(axis=-1).nonzero()
    assert (xs.min() + 8, ys.mean() + 0.5) == pytest.approx((8 * 11 + 4, 8 * 9 + 4), abs=0.6)


def test_evaluate_counts_as_predict_does_and_keeps_outside_heads(cli, weights, tmp_path):
    for seed, (name, points) in enumerate({"a": "5,5\n-3,400\n", "b": ""}.items()):
        save_photo(tmp_path / f"data/{name}.jpg", seed=seed)
        (tmp_path / f"data/{name}.csv").write_text(points)
    common = [tmp_path / "data", "--weights", weights, "--json"]
    errors = np.subtract([line["count"] for line in cli("predict", *common).lines], [2, 0])

    files = ["--csv", tmp_path / "a.csv", "--plot", tmp_path / "a.png"]
    expected = {"images": 2, "mae": np.abs(errors).mean(), "rmse": np.sqrt(np.mean(errors**2))}
    assert cli("evaluate", *common, *files).json == pytest.approx(expected, rel=1e-12)
    assert [float(row["error"]) for row in rows(tmp_path / "a.csv")] == pytest.approx(
        errors, abs=1e-4
    )
    assert Image.open(tmp_path / "a.png").format == "PNG"
    assert cli("evaluate", *common, "--csv", tmp_path / "data/a.csv").failed_with("inside the data")


def test_nwpus_submission(cli, weights, tmp_path):
    common = ["evaluate", layouts.nwpu(tmp_path / "data"), "--weights", weights]
    cli(*common, "--submission", tmp_path / "nwpu.txt").succeeded()
    counter = CrowdCounter.load(weights)
    lines = [f"{n} {counter(tmp_path / f'data/images/{n}.jpg').count:.4f}" for n in (3610, 3611)]
    assert (tmp_path / "nwpu.txt").read_text().splitlines() == lines
    assert cli(*common, "--split", "test").failed_with("has no labels", "--submission")
