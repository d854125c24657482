import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from hmstunet import cli as cli_module
from hmstunet.inference.counter import CrowdCounter
from hmstunet_kernels import BackendUnavailableError
from tests.toys import save_photo


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hmstunet", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "PIL", "matplotlib", "rich"}
    assert result.stdout.startswith("Usage: hmstunet train") and "--max-steps" in result.stdout


def test_the_collector_is_on_again_after_the_import():
    code = "import gc, hmstunet.cli.startup as s; s.import_network(); print(gc.isenabled())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_the_version_is_the_packages(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"hmstunet {project['version']}\n"


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        ("train nowhere --out run", ["nowhere: no such folder"]),
        ("check-data empty", ["empty: holds no photos"]),
        ("evaluate data --weights photo.jpg", ["photo.jpg: damaged"]),
        ("evaluate data --weights WEIGHTS --split dev", ["no split 'dev'"]),
        ("evaluate data --weights WEIGHTS --plot a.doc", ["a.doc", ".png"]),
        ("predict photo.jpg --weights gone", ["gone: no such checkpoint"]),
        ("export --weights WEIGHTS --out WEIGHTS", ["exists"]),
        ("predict gone.jpg --weights WEIGHTS", ["gone.jpg: no such file"]),
        ("predict empty --weights WEIGHTS", ["empty: holds no photos"]),
        ("predict photo.jpg --weights WEIGHTS --out photo.jpg", ["photo.jpg"]),
        ("predict photo.jpg --weights WEIGHTS --regions gone.json", ["gone.json", "No such file"]),
        ("predict photo.jpg --weights WEIGHTS --device gpu", ["unknown device 'gpu'"]),
        ("predict photo.jpg --weights WEIGHTS --every -1", ["--every"]),
        ("predict photo.jpg --weights WEIGHTS --heatmap-video", ["needs --out"]),
        ("export --weights WEIGHTS --out photo.jpg", ["photo.jpg", ".onnx"]),
    ],
)
def test_bad_input_gets_one_line(cli, weights, tmp_path, monkeypatch, command, phrases):
    monkeypatch.chdir(tmp_path)
    photo = save_photo(tmp_path / "photo.jpg").read_bytes()
    save_photo(tmp_path / "data/a.jpg").with_suffix(".txt").touch()
    (tmp_path / "empty").mkdir()
    outcome = cli(*[weights if word == "WEIGHTS" else word for word in command.split()])
    assert outcome.failed_with(*phrases)
    assert (len(outcome.err.splitlines()), outcome.out) == (1, "")
    assert (tmp_path / "photo.jpg").read_bytes() == photo


def test_a_missing_kernel_gets_one_line_and_a_bug_its_traceback(cli, monkeypatch):
    def fail_with(error):
        def load(*_, **__):
            raise error

        monkeypatch.setattr(CrowdCounter, "load", load)

    fail_with(BackendUnavailableError("the extension is not built"))
    assert cli("predict", "a.jpg").failed_with("the extension is not built")
    fail_with(ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        cli_module.main(["predict", "a.jpg"])


def test_doctor_prints_json(cli):
    assert json.loads(cli("doctor", "--device", "cpu", "--json").succeeded().out)


def test_the_demo_learns_and_can_be_rerun(cli, tmp_path):
    (tmp_path / "run").mkdir()
    assert cli("demo", "--out", tmp_path).failed_with("not from an earlier demo")
    (tmp_path / "run").rmdir()

    cli("demo", "--out", tmp_path, "--steps", "1").succeeded()
    report = cli("demo", "--out", tmp_path, "--steps", "110").succeeded().out
    model, guess = (
        float(re.search(rf"{name} +([\d.]+)", report)[1]) for name in ("HMSTUNet", "mean")
    )
    assert model < guess / 2
    assert re.search(r"attention.* ms .* ms", report)
    assert Image.open(tmp_path / "demo.png").width > 1000


def test_a_command_ends_quietly(weights, tmp_path):
    photo = save_photo(tmp_path / "a.jpg")
    command = [sys.executable, "-m", "hmstunet", "predict", photo, "--weights", weights]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
