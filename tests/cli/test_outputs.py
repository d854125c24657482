"""No command replaces an input, a label file or a checkpoint, and each replaces its own results."""

import shutil

import pytest

from tests.toys import save_photo

LABELS = "image,x,y\na.jpg,5,6\n"


def test_predict_keeps_a_label_table_and_replaces_its_own(cli, weights, tmp_path):
    save_photo(tmp_path / "a.jpg")
    (tmp_path / "counts.csv").write_text(LABELS)
    for _ in range(2):
        cli("predict", tmp_path, "--weights", weights, "--out", tmp_path).succeeded()
    assert (tmp_path / "counts.csv").read_text() == LABELS
    names = {"a.jpg", "counts.csv", "counts-2.csv", "a.heatmap.jpg", "a.density.npy"}
    assert {path.name for path in tmp_path.iterdir()} == names
    report = cli("check-data", tmp_path, "--json").succeeded().json
    assert (report["splits"]["all"]["points"], report["problems"]) == (1, [])


@pytest.mark.parametrize("flag", ["--csv", "--submission"])
def test_evaluate_replaces_only_its_own_results(cli, weights, tmp_path, flag):
    save_photo(tmp_path / "data/a.jpg")
    for name in ("linked.csv", "other.csv"):
        (tmp_path / name).write_text(LABELS)
    (tmp_path / "data/labels.csv").symlink_to(tmp_path / "linked.csv")
    for name in ("used.bin", "unused.bin"):
        shutil.copy(weights, tmp_path / name)

    def evaluate(name):
        options = ["--weights", tmp_path / "used.bin", "--split", "all", flag, tmp_path / name]
        return cli("evaluate", tmp_path / "data", *options)

    for name in ("linked.csv", "other.csv", "used.bin", "unused.bin"):
        before = (tmp_path / name).read_bytes()
        assert evaluate(name).failed_with(name, "not replaced")
        assert (tmp_path / name).read_bytes() == before
    evaluate("scores.txt").succeeded(), evaluate("scores.txt").succeeded()


def test_export_keeps_a_checkpoint_whatever_it_is_called(cli, weights, tmp_path):
    shutil.copy(weights, path := tmp_path / "a.onnx")
    assert cli("export", "--weights", weights, "--out", path).failed_with("is a checkpoint")
