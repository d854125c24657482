import pytest
import torch

from benchmarks import step_counts
from harness.kernel_counts import counting
from hmstunet_kernels import convnext_block
from hmstunet_kernels.convnext_block.declaration import CONVNEXT_BLOCK, Shape
from hmstunet_kernels.declaration import Images


def test_the_forward_of_plan_a_moves_what_a_hand_count_says():
    x, *weights = CONVNEXT_BLOCK.draw(Shape(1, 256, 256, 32, 128), torch.bfloat16)
    with counting() as count, torch.autocast("cpu", torch.bfloat16):
        convnext_block(x, *weights)
    # The cast, the convolution, LayerNorm, fc1, GELU, fc2 and the residual.
    assert sum(k.bytes for k in count.kernels) / x.numel() == pytest.approx(
        6 + 4 + 4 + 10 + 16 + 10 + 10, rel=0.01
    )
    assert sum(k.launches for k in count.kernels) == 8


def test_each_plan_moves_less_than_the_last():
    counted = [step_counts.count_plan(plan, Images(2, 512, 512), "test_convnext") for plan in "ACD"]
    a, c, d = (sum(kernel.bytes for kernel in kernels) for kernels, _ in counted)
    assert a > c > d and counted[0][1] > counted[2][1]
