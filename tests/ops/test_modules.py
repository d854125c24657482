import copy

import pytest
import torch

from hmstunet_kernels import DilatedAttention, DynamicConv2d
from tests.support.accuracy import random


def assert_matches_its_reference(layer, x):
    twin = copy.deepcopy(layer)
    twin.backend = "reference"
    results = []
    for module in (layer, twin):
        out = module(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    return results[0][0]


def test_attention_layer(target):
    layer = DilatedAttention(24, 3, border="mask", backend="fused").to(target.device)
    x = random(1, 4, 5, 24, device=target.device)
    assert assert_matches_its_reference(layer, x).shape == x.shape


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_dynamic_conv_layer_trains_on_one_channels_last_image(target, kernel_size):
    layer = DynamicConv2d(5, 7, kernel_size, stride=2, backend="fused")
    layer.to(target.device, memory_format=torch.channels_last)
    x = random(1, 5, 7, 8, device=target.device).contiguous(memory_format=torch.channels_last)
    assert assert_matches_its_reference(layer, x).shape == (1, 7, 4, 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DilatedAttention(50), "dim 50 cannot be split over 12 heads"),
        (lambda: DilatedAttention(64, 8), "8 heads cannot be split over 3 dilations"),
        (
            lambda: DilatedAttention(24)(torch.ones(1, 24, 4, 4)),
            r"x must have shape \[B, H, W, 24\]",
        ),
        (lambda: DynamicConv2d(4, 4, 2), "kernel_size must be odd"),
        (lambda: DynamicConv2d(4, 4, backend="cuda"), "backend must be"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
