"""The weights inside the package."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness.media import real_data
from hmstunet import CrowdCounter
from hmstunet.checkpoint import SHIPPED, load_header
from hmstunet.data.layouts import open_dataset
from hmstunet.inference.evaluate import evaluate
from tests.toys import crowd_photo, save_photo


@pytest.fixture(scope="module")
def counter():
    return CrowdCounter.load()


def test_the_file_is_small():
    assert SHIPPED.stat().st_size <= 15e6
    assert {t.dtype for t in load_file(SHIPPED).values() if t.is_floating_point()} == {torch.half}


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (110, 170, 240)])
def test_a_blank_image_has_nobody(counter, colour):
    assert counter(np.full((768, 1024, 3), colour, np.uint8)).count < 1


def test_no_test_photo_was_seen_and_real_crowds_are_counted(counter):
    dataset = open_dataset(real_data("ShanghaiTech/part_A_final"))
    history, photos = counter.history, dataset.samples("train")
    unseen = dataset.samples("test") + [photos[n - 1] for n in (2, 60, 97, 121, 139, 154)]
    seen = {*history.trained_on, *history.validated_on}
    assert not any(sample.is_among(seen) for sample in unseen)
    held_out = [sample for sample in photos if sample.is_among(history.validated_on)]
    scores = evaluate(counter, held_out[:6])
    assert scores.mae < 0.25 * scores.true.mean()


def test_they_are_the_default_and_can_be_fine_tuned(cli, counter, crowds, tmp_path):
    photo = save_photo(tmp_path / "a.png")
    assert cli("predict", photo, "--json").json["count"] == counter(photo).count
    flags = ["--weights", "shipped", "--max-steps", "1", "--crop", "64", "--out", tmp_path / "run"]
    cli("train", crowds, *flags).succeeded()
    assert load_header(tmp_path / "run/best.safetensors").model == load_header(SHIPPED).model


def test_fp16_weights_count_the_same(cli, weights, tmp_path):
    half = tmp_path / "half.safetensors"
    cli("export", "--weights", weights, "--out", half).succeeded()
    assert half.stat().st_size < 0.6 * weights.stat().st_size
    before, after = (CrowdCounter.load(path)(crowd_photo()).count for path in (weights, half))
    assert after == pytest.approx(before, rel=2e-3)
