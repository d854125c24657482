"""Sizes past the limits that kernels usually trip on."""

import contextlib
import functools

import pytest
import torch

from hmstunet_kernels import aggregate_kernels, dilated_attention_packed, sinkhorn
from hmstunet_kernels.dynamic_conv.reference import aggregate_reference
from tests.support.accuracy import assert_accurate, outputs_and_gradients, random
from tests.support.targets import HAS_GPU

from . import test_attention, test_dynamic_conv, test_sinkhorn

if not HAS_GPU:
    from harness.interpreter import only_last_programs


@pytest.mark.parametrize("shape", [(70_000, 1, 2), (1, 70_000, 1), (1, 1, 70_000)], ids=str)
def test_attention_past_65535(target, shape):
    if target.emulated:
        pytest.skip("test_machine_code.py checks these grids")
    test_attention.check(*test_attention.draw(target, *shape, 1, 4), dilations=(2,))


def test_aggregation_of_a_batch_past_65535(gpu):
    inputs, _ = test_dynamic_conv.draw(gpu.device, 66_000, 2, 1, 8, 1)
    torch.testing.assert_close(
        aggregate_kernels(*inputs, backend="fused"), aggregate_reference(*inputs)
    )


@pytest.mark.skipif(not HAS_GPU, reason="too slow to emulate")
@pytest.mark.parametrize("k", [1, 3])
def test_aggregation_at_the_models_largest_size(gpu, k):
    inputs, grad_out = test_dynamic_conv.draw(gpu.device, 8, 4, 768, 768, k, torch.bfloat16)
    assert_accurate(test_dynamic_conv.fused, aggregate_reference, inputs, grad_out)


def test_sinkhorn_with_50000_points_on_512_by_512_cells(target):
    inputs = test_sinkhorn.draw(target.device, [50_000], 512, 512)
    test_sinkhorn.check(*inputs, iterations=100 if target.device.type == "cuda" else 2)


def test_sinkhorn_of_a_batch_past_65535(target):
    if target.emulated:
        pytest.skip("too slow to emulate")
    density, points, offsets = test_sinkhorn.draw(target.device, [1] * 66_000, 1, 2)
    beta, _ = sinkhorn(density, points, offsets, iterations=2, backend="fused")
    last, _ = sinkhorn(density[-1:], points[-1:], offsets[:2], iterations=2, backend="reference")
    torch.testing.assert_close(beta[-1:], last, rtol=1e-5, atol=1e-4)


def test_attention_past_2_to_the_31_elements(target):
    """One map, of which only the last rows hold data. Untouched pages take no memory."""
    torch.use_deterministic_algorithms(False)  # It would fill every new tensor.
    height, width, heads, d, rows = 43_800, 8, 16, 128, 12
    qkv = _untouched(height, width, 3, heads, d, device=target.device)
    assert qkv[0, :-rows].numel() > 2**31
    grad_out = _untouched(height, width, heads, d, device=target.device)
    for x in (qkv, grad_out):
        x[:, -rows:] = random(*x[:, -rows:].shape, device=target.device)
    attend = functools.partial(dilated_attention_packed, dilations=(1,), backend="fused")

    # These programs write the last four rows or more, and the very last row needs no others.
    with only_last_programs(2 * heads) if target.emulated else contextlib.nullcontext():
        results = outputs_and_gradients(attend, [qkv], grad_out)
    reference = functools.partial(attend, backend="reference")
    exact = outputs_and_gradients(reference, [qkv[:, -rows:]], grad_out[:, -rows:], torch.float64)
    for ours, theirs in zip(results, exact, strict=True):
        assert (ours[:, -1] - theirs[:, -1]).norm() <= 2**-7 * theirs[:, -1].norm()


def _untouched(*shape, device):
    return torch.empty(1, *shape, dtype=torch.bfloat16, device=device)
