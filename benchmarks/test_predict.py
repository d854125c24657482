"""`hmstunet predict --out` on one photo with its start-up, on a folder and on a video.

The encoder is the smallest that we train, which leaves the network the least share of the time.
"""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

from hmstunet import CrowdCounter, HMSTUNet
from hmstunet.checkpoint import Header, save_checkpoint
from hmstunet.data.synthetic import draw_crowd
from hmstunet.inference.predict import Predictor
from tests.toys import write_video

pytestmark = pytest.mark.benchmark(group="predict")
PHOTOS, FRAMES = 12, 12


def photo(size, seed):
    """A drawn crowd with grain, so that it takes as long to decode as a real one."""
    rng = np.random.default_rng(seed)
    pixels = np.asarray(draw_crowd(rng, size, 500)[0])
    return (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    model, path = HMSTUNet("convnext_atto"), tmp_path_factory.mktemp("weights") / "a.safetensors"
    save_checkpoint(path, model, Header(model.config, tile=256))
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(PHOTOS):
        Image.fromarray(photo((1024, 768), seed)).save(folder / f"{seed}.jpg", quality=90)
    return folder


def time_predictor(benchmark, weights, path, items, **options):
    """Notes the items counted in a second, and the share of the time spent in the network."""
    counter, results, marks, shares = CrowdCounter.load(weights), [], [], []

    def mark(*_):
        if counter.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    counter.model.register_forward_pre_hook(mark)
    counter.model.register_forward_hook(mark)

    def predict():
        results.clear(), marks.clear()
        start = time.perf_counter()
        Predictor(counter, results.append, **options).run([path])
        shares.append((sum(marks[1::2]) - sum(marks[::2])) / (time.perf_counter() - start))

    benchmark.pedantic(predict, rounds=2, warmup_rounds=1)
    assert len(results) == items
    if benchmark.stats:
        benchmark.extra_info["images_per_second"] = round(items / benchmark.stats["median"], 2)
        benchmark.extra_info["network_share"] = round(float(np.median(shares[1:])), 3)


def test_one_photo_with_start_up(benchmark, weights, photos, tmp_path):
    command = [sys.executable, "-m", "hmstunet", "predict", photos / "0.jpg"]
    command += ["--weights", weights, "--out", tmp_path]
    benchmark.pedantic(subprocess.run, (command,), {"check": True}, rounds=3)
    assert (tmp_path / "0.heatmap.jpg").exists()


def test_folder(benchmark, weights, photos, tmp_path):
    time_predictor(benchmark, weights, photos, PHOTOS, out=tmp_path)


def test_video(benchmark, weights, tmp_path):
    pytest.importorskip("cv2")
    video = write_video(tmp_path / "a.mp4", [photo((1280, 720), seed) for seed in range(FRAMES)])
    time_predictor(benchmark, weights, video, FRAMES, out=tmp_path, heatmap_video=True)
