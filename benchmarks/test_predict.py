"""`hmstunet predict --out` on one photo with its start-up, on a folder and on a video.

The shipped model is small, which leaves the network the least share of the time.
"""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

from harness.media import write_video
from hmstunet import CrowdCounter
from hmstunet.data.synthetic import draw_crowd
from hmstunet.inference.predict import Predictor

PHOTOS, FRAMES = 8, 8


def photo(size, seed):
    """A drawn crowd with grain, so that it takes as long to decode as a real one."""
    rng = np.random.default_rng(seed)
    pixels = np.asarray(draw_crowd(rng, size, 500)[0])
    return (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(PHOTOS):
        Image.fromarray(photo((1024, 768), seed)).save(folder / f"{seed}.jpg", quality=90)
    return folder


def time_predictor(measure, name, path, items, **options):
    """Also notes the share of the time that is spent in the network."""
    counter, marks, shares = CrowdCounter.load(), [], []

    def mark(*_):
        if counter.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    counter.model.register_forward_pre_hook(mark)
    counter.model.register_forward_hook(mark)

    def predict():
        marks.clear()
        results, start = [], time.perf_counter()
        Predictor(counter, results.append, **options).run([path])
        shares.append((sum(marks[1::2]) - sum(marks[::2])) / (time.perf_counter() - start))
        return results

    def check(results):
        assert len(results) == items

    def notes():
        return {"network_share": round(float(np.median(shares[2:])), 3)}

    measure(
        "predict",
        lambda: predict,
        check,
        notes=notes,
        replay=False,
        rounds=3,
        input=name,
        items=items,
    )


def test_one_photo_with_start_up(measure, photos, tmp_path):
    command = [sys.executable, "-m", "hmstunet", "predict", photos / "0.jpg", "--out", tmp_path]

    def check(process):
        assert process.returncode == 0 and (tmp_path / "0.heatmap.jpg").exists()

    name = "one 1024 x 768 photo, with start-up"
    measure(
        "predict",
        lambda: lambda: subprocess.run(command),
        check,
        replay=False,
        rounds=3,
        input=name,
        items=1,
    )


def test_folder(measure, photos, tmp_path):
    time_predictor(measure, "a folder of 1024 x 768 photos", photos, PHOTOS, out=tmp_path)


def test_video(measure, tmp_path):
    pytest.importorskip("av")
    video = write_video(tmp_path / "a.mp4", [photo((1280, 720), seed) for seed in range(FRAMES)])
    name = "a 1280 x 720 video, with its heat map"
    time_predictor(measure, name, video, FRAMES, out=tmp_path, heatmap_video=True)
