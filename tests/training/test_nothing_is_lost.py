"""Runs whose files have gone or changed, and runs of format 1."""

import json
import os
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hmstunet.checkpoint import load_header
from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize
from hmstunet.data.layouts import open_dataset
from hmstunet.training.config import TrainConfig
from hmstunet.training.splits import choose_splits
from tests.data import exports
from tests.toys import TINY_FLAGS, save_photo
from tests.training.runs import FLAGS, record


@pytest.fixture
def run(cli, crowds, tmp_path):
    cli("train", crowds, *FLAGS, "--out", tmp_path / "run").succeeded()
    return tmp_path / "run"


@pytest.mark.parametrize("gone", [["last.safetensors"], ["last.safetensors", "metrics.jsonl"]])
def test_a_run_without_its_last_checkpoint_does_not_start_afresh(cli, crowds, run, gone):
    for name in gone:
        (run / name).unlink()
    best = (run / "best.safetensors").read_bytes()
    assert cli("train", crowds, *FLAGS, "--out", run, "--resume").failed_with(
        "last.safetensors: is missing"
    )
    assert (run / "best.safetensors").read_bytes() == best


def test_a_kill_between_the_first_two_saves_resumes(cli, crowds, run, tmp_path):
    cli("train", crowds, *FLAGS, "--max-steps", "3", "--out", tmp_path / "killed").succeeded()
    (tmp_path / "killed/last.safetensors").unlink()
    cli("train", crowds, *FLAGS, "--out", tmp_path / "killed", "--resume").succeeded()
    assert load_header(tmp_path / "killed/last.safetensors").history.step == 8


def test_a_missing_best_checkpoint_is_said_and_made_good(cli, crowds, run):
    (run / "best.safetensors").unlink()
    assert "is missing" in cli("train", crowds, *FLAGS, "--out", run, "--resume").succeeded().err
    assert load_header(run / "best.safetensors").history.step == 8


@pytest.mark.parametrize("recipe", ["custom", "refine"])
def test_a_fine_tune_inherits_from_its_parent_and_then_needs_it_no_more(
    cli, crowds, run, tmp_path, recipe
):
    save_photo(tmp_path / "own/a.jpg")
    (tmp_path / "own/a.txt").write_text("5 6")
    flags = [tmp_path / "own", "--weights", run / "best.safetensors", "--recipe", recipe]
    flags += ["--batch-size", "2", "--validate-on", "nothing", "--out", tuned := tmp_path / "tuned"]
    cli("train", *flags, "--max-steps", "1").succeeded()
    shutil.rmtree(run)
    cli("train", *flags, "--max-steps", "2", "--resume").succeeded()
    assert load_header(tuned / "best.safetensors").tile == 64
    score = cli(
        "evaluate", crowds, "--weights", tuned / "best.safetensors", "--split", "val", "--json"
    )
    assert "3 of these photos chose this checkpoint" in score.json["note"]


def test_an_edit_in_the_middle_of_a_photo_changes_its_fingerprint(tmp_path):
    path = save_photo(tmp_path / "a.bmp", (400, 400))
    before, content = Sample(path, (400, 400), None).fingerprint, bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert Sample(path, (400, 400), None).fingerprint != before


def test_a_second_run_leaves_the_cached_photos_that_the_first_reads(crowds, tmp_path):
    shutil.copytree(crowds / "val", tmp_path / "data")
    samples, cache = open_dataset(tmp_path / "data").samples("all"), tmp_path / "cache"
    first = cache_samples(samples, Resize(), 64, cache)
    os.utime(samples[0].path, (1, 1))
    second = cache_samples(samples, Resize(), 64, cache)
    assert (first[0].pixels() == second[0].pixels()).all()
    outdated = first[0].file
    del first, second
    cache_samples(samples, Resize(), 64, cache)
    assert not outdated.exists()


def as_format_1(run, splits):
    """Rewrites a run as the first release wrote it."""
    old = {s.fingerprint: s.format_1_fingerprint for s in splits.train + splits.val}
    for path in run.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["hmstunet"]) | {"format_version": 1}
        del metadata["crc32"]["header"], metadata["history"]["chose_ancestors"]
        for name in ("trained_on", "validated_on"):
            metadata["history"][name] = [old[photo] for photo in metadata["history"][name]]
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"hmstunet": json.dumps(metadata)})
    content = record(run) | {"format_version": 1, "photos": splits.summary(1)}
    del content["settings"]["label_class"], content["settings"]["tune"]
    (run / "run.json").write_text(json.dumps(content))


def test_format_1_keeps_its_notes_and_resumes_under_the_new_label_rules(cli, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    for seed in range(4):
        save_photo(data / f"{seed}/a.jpg", exports.SIZE, seed)
        exports.labelme(data / str(seed), [("head", 20, 30), ("person", 20, 50)])
    flags = [data, *TINY_FLAGS, "--out", run, "--resume"]
    cli("train", *flags, "--max-steps", "2", "--label-class", "*").succeeded()  # as it counted then
    as_format_1(run, choose_splits([open_dataset(data, classes="*")], TrainConfig()))

    score = cli("evaluate", data, "--weights", run / "best.safetensors", "--split", "val", "--json")
    assert score.json["images"] == 1 and "chose this checkpoint" in score.json["note"]
    assert "now left out" in cli("train", *flags, "--max-steps", "4").succeeded().err
    assert load_header(run / "last.safetensors").history.step == 4
    exports.labelme(data / "0", [("head", 25, 30), ("person", 20, 50)])
    assert cli("train", *flags, "--max-steps", "6").failed_with("other photos or labels")
