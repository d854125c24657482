import json
import shutil
from dataclasses import fields
from inspect import signature

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hmstunet.checkpoint import load_header, load_model
from hmstunet.cli.train import train
from hmstunet.data.images import Resize
from hmstunet.data.layouts import open_dataset
from hmstunet.errors import InputError
from hmstunet.model import HMSTUNet, ModelConfig
from hmstunet.training.config import TrainConfig, from_recipe
from hmstunet.training.experiment import resolve_config
from hmstunet.training.splits import choose_splits
from tests import layouts
from tests.toys import TINY_FLAGS
from tests.training.runs import FLAGS, metrics, record

ONE_STEP = [*TINY_FLAGS, "--max-steps", "1"]


def test_a_run_writes_what_it_promises(cli, crowds, tmp_path):
    data_before = sorted(crowds.rglob("*"))
    score = cli("train", crowds, *FLAGS, "--out", tmp_path, "--test", "--json").succeeded().json
    assert sorted(crowds.rglob("*")) == data_before

    best, lines = tmp_path / "best.safetensors", metrics(tmp_path)
    assert [(line["epoch"], line["step"]) for line in lines] == [(1, 3), (2, 6), (3, 8)]
    assert record(tmp_path)["settings"]["seed"] == 0
    assert record(tmp_path)["versions"]["torch"] == torch.__version__
    assert score == json.loads((tmp_path / "test.json").read_text())
    evaluate = ("evaluate", crowds, "--weights", best, "--device", "cpu", "--json")
    assert score == cli(*evaluate).json and "note" not in score

    validation = cli(*evaluate, "--split", "val").json
    assert validation["mae"] == min(line["val_mae"] for line in lines)
    assert "3 of these photos chose this checkpoint" in validation["note"]
    assert "6 of these photos trained" in cli(*evaluate, "--split", "train").json["note"]

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    terms = {f"train/{name}" for name in ("count", "transport", "variation", "crops_per_second")}
    assert terms | {"val/mae", "val/rmse"} <= set(board["scalars"])
    assert board["images"] == ["density/0", "density/1"]


def test_every_setting_is_a_flag_and_the_models_defaults_are_kept():
    assert {field.name for field in fields(TrainConfig)} <= set(signature(train).parameters)
    assert all(getattr(TrainConfig, field.name) == field.default for field in fields(ModelConfig))


@pytest.mark.parametrize(
    ("recipe", "crop", "batch", "decay"),
    [
        *[("sha", 256, 8, 5e-3), ("shb", 512, 8, 5e-3), ("ucf-cc-50", 512, 8, 1e-4)],
        *[("qnrf", 512, 32, 1e-4), ("nwpu", 384, 8, 1e-4), ("jhu", 512, 8, 1e-4)],
    ],
)
def test_the_recipes_are_the_papers(recipe, crop, batch, decay):
    config = from_recipe(recipe)
    assert (config.crop, config.batch_size, config.weight_decay) == (crop, batch, decay)
    assert (config.lr, config.total_steps(3), config.lr_factor(2999, 3000)) == (1e-5, 3000, 1)


def test_the_schedule_and_the_length():
    config = from_recipe("custom", warmup_steps=4, max_steps=5000)
    factors = [config.lr_factor(step, 104) for step in (0, 3, 4, 54, 104)]
    assert factors == pytest.approx([0.25, 1, 1, 0.5, 0])
    assert config.total_steps(3) == 5000
    assert from_recipe("custom", epochs=2, max_steps=5000).total_steps(3) == 6


def test_a_data_sets_recipe_is_the_default_and_goes_with_the_weights(cli, tmp_path):
    data, run = layouts.nwpu(tmp_path / "data"), tmp_path / "run"
    flags = ["--long-side", "0", "--min-side", "72", "--transport-weight", "0", "--test", "--json"]
    score = cli("train", data, *ONE_STEP, *flags, "--msvit-strides", "none", "--out", run).json
    assert record(run)["settings"]["recipe"] == "nwpu"
    header = load_header(run / "best.safetensors")
    assert (header.tile, header.resize, header.model.msvit_strides) == (64, Resize(72), ())
    assert score["images"] == 2 and "chose this checkpoint" in score["note"]


def test_validation_is_a_seeded_slice_of_the_training_photos(tmp_path):
    dataset = open_dataset(layouts.shanghaitech(tmp_path))

    def names(**flags):
        splits = choose_splits([dataset], from_recipe("sha", **flags))
        return [[s.path.stem[4:] for s in part] for part in (splits.train, splits.val)]

    slices = [names(seed=seed) for seed in range(6)]
    assert all(sorted(train + val) == list("1234") and len(val) == 1 for train, val in slices)
    assert names(seed=3) == slices[3] and len({val[0] for _, val in slices}) > 1
    assert names(validate_on="test") == [list("1234"), list("67")]
    assert names(validate_on="nothing") == [list("1234"), []]


def test_five_folds_in_one_command(cli, tmp_path):
    data, run = layouts.ucf_cc_50(tmp_path / "data"), tmp_path / "run"
    score = cli("train", data, *ONE_STEP, "--fold", "all", "--out", run, "--json").succeeded().json
    assert score["images"] == 50 and "note" not in score
    assert score["mae"] == pytest.approx(sum(fold["mae"] for fold in score["folds"].values()) / 5)
    weights = run / "fold3/best.safetensors"
    again = cli("evaluate", data, "--weights", weights, "--device", "cpu", "--json").json
    assert again == score["folds"]["fold3"]


def test_fine_tuning_starts_from_the_checkpoint(cli, crowds, weights, tmp_path):
    flags = ["--weights", weights, "--max-steps", "1", "--lr", "1e-9", "--freeze-bn"]
    cli("train", crowds, *flags, "--validate-on", "nothing", "--out", tmp_path).succeeded()
    (tuned, header), (start, _) = load_model(tmp_path / "best.safetensors"), load_model(weights)
    torch.testing.assert_close(tuned.state_dict(), start.state_dict())
    assert header.tile == 64
    with pytest.raises(InputError, match="trained with --encoder test_convnext, not resnet18"):
        resolve_config([open_dataset(crowds)], weights=weights, encoder="resnet18")


def test_refining_needs_weights_and_keeps_their_statistics(cli, crowds, weights, tmp_path):
    command = ["train", crowds, "--recipe", "refine", "--crop", "64", "--max-steps", "1"]
    assert cli(*command, "--out", tmp_path / "refused").failed_with("refine", "--weights")
    before = load_model(weights)[0].decoder.merges[0][1].running_var
    for flags, kept in (([], True), (["--no-freeze-bn"], False)):
        run = tmp_path / str(kept)
        cli(*command, *flags, "--weights", weights, "--out", run).succeeded()
        after = load_model(run / "last.safetensors")[0].decoder.merges[0][1].running_var
        assert torch.equal(after, before) == kept


def test_a_folder_named_twice_trains_twice_and_holds_out_the_same_photos(tmp_path):
    dataset, config = open_dataset(layouts.shanghaitech(tmp_path)), from_recipe("sha")
    once, twice = (choose_splits([dataset] * times, config) for times in (1, 2))
    assert (twice.train, twice.val) == (2 * once.train, 2 * once.val)


@pytest.mark.parametrize(
    ("factor", "message"), [(0.0, "all zeros"), (torch.nan, "not finite")], ids=["dead", "nan"]
)
def test_a_run_that_cannot_learn_says_why(cli, crowds, tmp_path, monkeypatch, factor, message):
    forward = HMSTUNet.forward
    monkeypatch.setattr(HMSTUNet, "forward", lambda *args: factor * forward(*args))
    flags = ["--max-steps", "3", "--batch-size", "4", "--validate-on", "nothing"]
    outcome = cli("train", crowds, *TINY_FLAGS, *flags, "--out", tmp_path)
    assert outcome.failed_with(message, "--lr")
    assert load_header(tmp_path / "last.safetensors").history.step == 2


@pytest.mark.parametrize(
    "exhaust", [lambda: torch.empty(1 << 60, dtype=torch.uint8), torch.OutOfMemoryError]
)
def test_running_out_of_memory_names_both_remedies(cli, crowds, tmp_path, monkeypatch, exhaust):
    def forward(*_):
        raise exhaust()

    with monkeypatch.context() as patch:
        patch.setattr(HMSTUNet, "forward", forward)
        outcome = cli("train", crowds, *ONE_STEP, "--out", tmp_path)
    assert outcome.failed_with("out of memory", "--checkpointing", "--accumulate")
    remedies = ["--checkpointing", "--accumulate", "2"]
    cli("train", crowds, *ONE_STEP, *remedies, "--out", tmp_path).succeeded()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--crop", "100"], "--crop must be a multiple of 8"),
        (["--lr", "nan"], "--lr must be more than 0"),
        (["--epochs", "0"], "--epochs must be at least 1"),
        (["--recipe", "shc"], "unknown recipe 'shc'"),
        (["--accumulate", "3"], "a batch of 2 cannot be split"),
        (["--dcab-strides", "4"], "--dcab-strides takes some of 8,16,32"),
        (["--encoder", "convnext_nope"], "unknown encoder"),
        (["--encoder-weights", "missing.safetensors"], "missing.safetensors"),
        (["--fold", "2"], "--fold is for UCF_CC_50"),
        (["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_bad_settings_get_one_line(cli, crowds, tmp_path, flags, message):
    assert cli("train", crowds, *ONE_STEP, *flags, "--out", tmp_path).failed_with(message)


def test_other_peoples_folders_are_left_alone(cli, crowds, tmp_path):
    data = shutil.copytree(crowds, tmp_path / "data")
    assert cli("train", data, *ONE_STEP, "--out", data / "run").failed_with(
        "inside the data folder"
    )
    assert cli("train", data, *ONE_STEP, "--out", tmp_path, "--resume").failed_with("is not a run")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
