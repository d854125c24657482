import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hmstunet_kernels import depthwise_conv_norm
from hmstunet_kernels.depthwise.reference import depthwise_reference
from tests.support.accuracy import FLOAT_DTYPES, assert_accurate, outputs_and_gradients, random
from tests.support.layouts import LAYOUTS

fused = functools.partial(depthwise_conv_norm, backend="fused")
reference = functools.partial(depthwise_reference, eps=1e-6)


def draw(device, *shape, k=7, dtype=torch.float32):
    """([x, the four parameters], grad_out)."""
    new = functools.partial(random, dtype=dtype, device=device)
    channels = shape[3]
    return [new(*shape), new(channels, 1, k, k) / k, *new(3, channels)], new(*shape)


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_accuracy_on_drawn_cases(target, data):
    torch.manual_seed(0)
    side = st.integers(1, 11)
    inputs, grad_out = draw(
        target.device,
        *data.draw(st.tuples(st.integers(1, 2), side, side, st.integers(8, 50))),
        k=data.draw(st.sampled_from([7, 3])),
        dtype=data.draw(st.sampled_from(FLOAT_DTYPES)),
    )
    *inputs, grad_out = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x) for x in (*inputs, grad_out)
    )
    assert_accurate(fused, reference, inputs, grad_out)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_several_tiles(target, dtype):
    assert_accurate(fused, reference, *draw(target.device, 1, 10, 9, 96, dtype=dtype))


def test_programs_that_take_several_blocks(gpu, monkeypatch):
    monkeypatch.setattr("hmstunet_kernels.depthwise.gpu.PROGRAMS", 2)
    assert_accurate(fused, reference, *draw(gpu.device, 9, 17, 12, 16, k=3))


@pytest.mark.parametrize("channels", [7, 12, 40, 96])
@pytest.mark.parametrize("k", [1, 5, 7])
def test_every_vector_width_over_more_tiles_than_parts(cpu, channels, k):
    assert_accurate(fused, reference, *draw("cpu", 5, 35, 37, channels, k=k))


def test_the_thread_count_changes_no_bit(cpu, thread_count):
    case, results = draw("cpu", 3, 20, 33, 48), []
    for threads in (1, 2, 5):
        thread_count(threads)
        results.append(outputs_and_gradients(fused, *case))
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


def test_empty_batch(target):
    out, grad_x, *rest = outputs_and_gradients(fused, *draw(target.device, 0, 4, 4, 8))
    assert out.shape == grad_x.shape == (0, 4, 4, 8)
    assert not any(grad.any() for grad in rest)


def test_reference_passes_gradcheck():
    inputs, _ = draw("cpu", 1, 3, 4, 3, k=3, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        depthwise_conv_norm, [x.clone().requires_grad_() for x in inputs]
    )
