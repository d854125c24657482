"""Runs the manual's commands on made-up data, with a small model and one step."""

import re
import shutil

import pytest
from PIL import Image

from harness.media import write_video
from hmstunet.checkpoint import load_header
from hmstunet.data.layouts import open_dataset
from tests import layouts, manual
from tests.inference.test_regions import labelme
from tests.toys import TINY_FLAGS, crowd_frames, save_photo

QUICK = ["--max-steps", "1", "--long-side", "0", "--min-side", "0"]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_training_and_data_pages(cli, crowds, workspace):
    for part in "AB":
        layouts.shanghaitech(workspace / f"ShanghaiTech/part_{part}_final")
    layouts.ucf_cc_50(workspace / "UCF_CC_50")
    layouts.qnrf(workspace / "UCF-QNRF")
    layouts.nwpu(workspace / "NWPU-Crowd")
    shutil.copytree(crowds, "my-photos")
    commands = [*map(manual.commands, ("training", "data", "model-card"))]
    commands = [command for page in commands for command in page]
    assert len(commands) > 10
    for command in commands:
        if command[0] == "train":
            shutil.rmtree(command[command.index("--out") + 1], ignore_errors=True)
            command += QUICK + (["--crop", "64"] if "shipped" in command else TINY_FLAGS)
        cli(*command).succeeded()


def test_every_ablation_is_another_experiment(cli, crowds, workspace):
    rows = re.findall(r"^\| [^|]+ \| `(--.*?)` \| \d", manual.page("training"), re.MULTILINE)
    assert len(rows) == 9
    experiments = set()
    for index, flags in enumerate(rows):
        small = [
            "--encoder",
            "test_convnext",
            "--no-pretrained",
            "--crop",
            "64",
            "--batch-size",
            "2",
        ]
        cli("train", crowds, *small, *QUICK, *flags.split(), "--out", index).succeeded()
        best = workspace / f"{index}/best.safetensors"
        experiments.add((load_header(best).model, best.read_bytes()))
    assert len(experiments) == 9


def test_the_table_on_the_data_page(workspace):
    for name in ("gate.jpg", "empty.jpg"):
        save_photo(workspace / name)
    (workspace / "heads.csv").write_text(manual.blocks("data", "csv")[0])
    assert [sample.heads for sample in open_dataset(workspace).samples("all")] == [0, 2]


def test_the_counting_page(cli, workspace, capsys):
    pytest.importorskip("av")
    save_photo(workspace / "photo.jpg"), save_photo(workspace / "more-photos/photo.jpg")
    Image.new("1", (150, 100), 1).save("gate.png")
    labelme(workspace, [("stage", "rectangle", [(0, 0), (50, 50)])], (150, 100))
    (workspace / "regions.json").rename("zones.json")
    write_video(workspace / "clip.mp4", crowd_frames(6))
    for command in manual.commands("inference"):
        if command[0] != "export":  # tests/inference/test_export.py runs that section
            cli(*command).succeeded()
    for name in re.findall(r"^\| `(\S+\.\w+)` \|", manual.page("inference"), re.MULTILINE):
        assert (workspace / "results" / name).exists()

    count = cli("predict", "photo.jpg", "--json").json["count"]
    exec(manual.blocks("inference", "python")[0], {})
    assert capsys.readouterr().out == f"{count} (13, 19)\n"


@pytest.mark.parametrize("page", ["kernels", "architecture", "../README"])
def test_the_python_examples_compute_something(page):
    examples = manual.blocks(page, "python")
    assert examples
    for example in examples:
        exec(example, names := {})
        result = names.get("y", names.get("density"))
        assert result.numel() and result.isfinite().all()


def test_every_link_leads_somewhere():
    for path in [manual.ROOT / "README.md", *manual.ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / (file or path.name)
            assert target.exists(), (path, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], (
                    path,
                    anchor,
                )
