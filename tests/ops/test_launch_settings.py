"""Every setting that the sweep tries gives the right answer, so that any of them can be adopted."""

import pytest
import torch

from benchmarks import sweep
from hmstunet_kernels import sinkhorn
from tests.ops.cases import CASES
from tests.support.accuracy import outputs_and_gradients, random


def results(op, device, backend):
    torch.manual_seed(0)
    if op == "sinkhorn":
        points, offsets = 40 * random(9, 2, device=device).abs() % 40, torch.tensor([0, 3, 9])
        density = random(2, 5, 5, device=device).abs()
        return sinkhorn(density, points, offsets.to(device), iterations=5, backend=backend)
    case = CASES["packed-gpu" if op == "attention" else "depthwise-gpu"]
    return outputs_and_gradients(lambda *x: case(*x, backend=backend), *case.draw(device, 5, 3))


@pytest.mark.parametrize(
    ("op", "setting"), [(op, one) for op, many in sweep.settings().items() for one in many]
)
def test_setting(gpu, op, setting):
    with sweep.applied(op, setting):
        actual = results(op, gpu.device, "fused")
    for ours, theirs in zip(actual, results(op, gpu.device, "reference"), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
