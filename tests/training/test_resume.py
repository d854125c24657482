import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hmstunet.checkpoint import load_header
from hmstunet.cli import main
from hmstunet.inference.counter import CrowdCounter
from hmstunet.training import trainer
from hmstunet.training.folder import locked
from hmstunet.training.step import TrainStep
from tests.training.runs import FLAGS, assert_same_run, metrics, record


@pytest.fixture(scope="module")
def uninterrupted(crowds, tmp_path_factory):
    root = tmp_path_factory.mktemp("uninterrupted")
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(crowds), *FLAGS, f"--out={root / 'run'}", f"--cache-dir={root}"])
    return root / "run"


@pytest.fixture
def train(cli, crowds, tmp_path):
    return lambda *flags: cli("train", crowds, *FLAGS, "--out", tmp_path / "run", *flags)


def before_call(patch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, wrapper)


@pytest.mark.parametrize(
    ("number", "owner", "name", "call", "step"),
    [
        (signal.SIGINT, TrainStep, "__call__", 5, 5),
        (signal.SIGTERM, TrainStep, "__call__", 1, 1),
        (signal.SIGTERM, CrowdCounter, "count", 7, 6),
    ],
    ids=["ctrl-c", "sigterm", "sigterm-in-validation"],
)
def test_a_signal_saves_and_resuming_gives_the_same_bits(
    train, uninterrupted, tmp_path, monkeypatch, number, owner, name, call, step
):
    with monkeypatch.context() as patch:
        before_call(patch, owner, name, call, lambda: signal.raise_signal(number))
        outcome = train()
    assert outcome.code == 128 + number and "--resume" in outcome.err
    assert load_header(tmp_path / "run/last.safetensors").history.step == step
    train("--resume").succeeded()
    assert_same_run(tmp_path / "run", uninterrupted)


KILLED_IN_A_SAVE = """
import os, signal, sys, torch
from pathlib import Path
from hmstunet.cli import main

torch.set_num_threads(int(sys.argv[1]))
write_bytes, saves = Path.write_bytes, []

def die_in_the_second_save(path, content):
    saves.extend([path] * ("last" in path.name))
    write_bytes(path, content[:1000] if saves[1:] else content)
    if saves[1:]:
        os.kill(os.getpid(), signal.SIGKILL)

Path.write_bytes = die_in_the_second_save
main(sys.argv[2:])
"""


def test_resuming_after_a_kill_in_a_save_gives_the_same_bits(
    train, crowds, uninterrupted, tmp_path
):
    run, threads = tmp_path / "run", str(torch.get_num_threads())
    command = [
        sys.executable,
        "-c",
        KILLED_IN_A_SAVE,
        threads,
        "train",
        crowds,
        *FLAGS,
        "--out",
        run,
    ]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert load_header(run / "last.safetensors").history.step == 3
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 4, "st')
    train("--resume").succeeded()
    assert_same_run(run, uninterrupted)
    assert not list(run.glob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint(train, uninterrupted, tmp_path, monkeypatch):
    last, write_bytes = tmp_path / "run/last.safetensors", Path.write_bytes

    def fill_the_disk(path, content):
        if "last" in path.name and last.exists():
            write_bytes(path, content[:1000])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk)
        patch.setattr(trainer, "_SAVE_INTERVAL", 0)
        assert train().failed_with(last, "No space left")
    assert not list(last.parent.glob("*.partial"))
    train("--resume").succeeded()
    assert_same_run(tmp_path / "run", uninterrupted)


def test_a_run_is_never_overwritten(train, cli, crowds, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    assert train().failed_with(run, "--resume")
    assert train("--resume", "--lr", "0.5", "--seed", "4").failed_with(
        "--lr was 0.001, now 0.5", "--seed was 0, now 4"
    )
    with locked(run):
        assert train("--resume").failed_with("another process")
    moved = shutil.copytree(crowds, tmp_path / "moved")
    cli("train", moved, *FLAGS, "--out", run, "--resume").succeeded()
    (moved / "train/crowd_0.csv").write_text("5,5\n")
    assert cli("train", moved, *FLAGS, "--out", run, "--resume").failed_with("the data was")
    assert_same_run(run, uninterrupted)


def test_a_finished_run_can_be_made_longer(train, uninterrupted, tmp_path):
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    assert "--max-steps was 8, now 9" in train("--resume", "--max-steps", "9").succeeded().err
    assert [line["step"] for line in metrics(run)] == [3, 6, 8, 9]


def test_a_run_from_before_a_setting_existed_resumes(train, uninterrupted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_call(patch, TrainStep, "__call__", 2, lambda: signal.raise_signal(signal.SIGINT))
        train()
    older = record(tmp_path / "run")
    del older["settings"]["focus"]
    (tmp_path / "run/run.json").write_text(json.dumps(older))
    train("--resume").succeeded()
    assert_same_run(tmp_path / "run", uninterrupted)
