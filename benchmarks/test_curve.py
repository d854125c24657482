"""The fast path follows the reference's loss over 200 steps on real photos.

Training is chaotic, so rounding alone parts two runs. The yardstick is how far the reference parts
from itself when its learning rate changes by one part in a million.
"""

import numpy as np
import pytest
import torch

from benchmarks.timing import DEVICE
from harness.media import real_data
from hmstunet import DMCountLoss, HMSTUNet
from hmstunet.data.cache import cache_samples
from hmstunet.data.images import Resize
from hmstunet.data.layouts import open_dataset
from hmstunet.data.loader import CropLoader
from hmstunet.training.step import TrainStep, make_optimizer
from hmstunet_kernels import choices

STEPS, WINDOW, CROP = 200, 25, 128


def test_loss_curve(request, record, tmp_path):
    if request.config.getoption("shapes") == "quick":
        pytest.skip("the curve is in the longer sets")
    photos = open_dataset(real_data("ShanghaiTech/part_A_final")).samples("train")
    loader = CropLoader(cache_samples(photos, Resize(), CROP, tmp_path), CROP, batch_size=4)

    def curve(backend, lr):
        torch.manual_seed(0)
        model = HMSTUNet("convnext_atto", backend=backend).to(DEVICE)
        loss, optimizer = DMCountLoss(backend=backend), make_optimizer(model, lr)
        step = TrainStep(model, loss, optimizer, precision="fp32", cuda_graph=backend == "auto")
        choices.forget()
        step.tune(loader.batch(0))
        losses = torch.stack([step(loader.batch(index))[0] for index in range(STEPS)])
        return losses.view(-1, WINDOW).mean(1).cpu().numpy()

    curves = {
        "fused": curve("auto", 1e-5),
        "reference": curve("reference", 1e-5),
        "nudged": curve("reference", 1.000001e-5),
    }
    for rival, means in curves.items():
        record("curve", rival=rival, window=WINDOW, losses=[round(x, 2) for x in means.tolist()])
    gaps = {name: np.abs(means - curves["reference"]).max() for name, means in curves.items()}
    assert gaps["fused"] <= 3 * gaps["nudged"]
