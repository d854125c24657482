import functools
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmstunet_kernels import dilated_attention, dilated_attention_packed
from hmstunet_kernels.attention.reference import attention_reference
from tests.support.accuracy import (
    FLOAT_DTYPES,
    assert_accurate,
    assert_same_bits,
    golden,
    outputs_and_gradients,
    random,
)
from tests.support.layouts import LAYOUTS

WINDOWS = [k for k in (3, 1, 5, 7) if k <= int(os.environ.get("HMSTUNET_TEST_LARGEST_WINDOW", 7))]
fused = functools.partial(dilated_attention, backend="fused")


def check(inputs, grad_out, kernel_size=3, dilations=(1, 2, 3), scale=None, border="zeros"):
    """The accuracy rule, for [q, k, v] or [qkv]."""
    packed = len(inputs) == 1
    options = {"kernel_size": kernel_size, "dilations": dilations, "scale": scale, "border": border}
    function = dilated_attention_packed if packed else dilated_attention

    def reference(*xs):
        factor = grad_out.shape[-1] ** -0.5 if scale is None else scale
        q, k, v = xs[0].unbind(3) if packed else xs
        return attention_reference(q, k, v, kernel_size, dilations, factor, border == "mask")

    assert_accurate(
        functools.partial(function, **options, backend="fused"), reference, inputs, grad_out
    )


def draw(target, *shape, dtype=torch.float32):
    """([q, k, v], grad_out)."""
    *inputs, grad_out = (random(*shape, dtype=dtype, device=target.device) for _ in range(4))
    return inputs, grad_out


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_golden(target, backend):
    g = golden("attention", target.device)
    function = functools.partial(
        dilated_attention,
        kernel_size=g["kernel_size"].item(),
        dilations=g["dilations"].tolist(),
        backend=backend,
    )
    results = outputs_and_gradients(function, [g["q"], g["k"], g["v"]], g["grad_out"])
    torch.testing.assert_close(results, [g["out"], g["grad_q"], g["grad_k"], g["grad_v"]])


@given(data=st.data())
def test_accuracy_on_drawn_cases(target, data):
    torch.manual_seed(0)
    dilations = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    heads = len(dilations) * data.draw(st.integers(1, 2 if target.emulated else 4))
    side = st.integers(1, 6 if target.emulated else 19)
    d = data.draw(st.sampled_from([8, 16, 32]) | st.integers(1, 40 if target.emulated else 128))
    shape = (data.draw(st.integers(1, 2)), data.draw(side), data.draw(side), heads, d)
    inputs, grad_out = draw(target, *shape, dtype=data.draw(st.sampled_from(FLOAT_DTYPES)))
    if data.draw(st.booleans(), label="packed"):
        inputs = [torch.stack(inputs, dim=3)]
    *inputs, grad_out = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x) for x in (*inputs, grad_out)
    )
    check(
        inputs,
        grad_out,
        kernel_size=data.draw(st.sampled_from([3, 1, 5] if target.emulated else WINDOWS)),
        dilations=dilations,
        scale=data.draw(st.sampled_from([None, 0.3, -0.2])),
        border=data.draw(st.sampled_from(["zeros", "mask"])),
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("d", [1, 12, 24, 48, 64, 72, 128])
def test_head_sizes(target, d, dtype):
    check(*draw(target, 1, 5, 4, 2, d, dtype=dtype), dilations=(1, 2))


@pytest.mark.parametrize("border", ["zeros", "mask"])
@pytest.mark.parametrize("kernel_size", [k for k in WINDOWS if k > 1])
def test_windows(target, kernel_size, border):
    inputs, grad_out = draw(target, 1, 9, 10, 2, 8, dtype=torch.bfloat16)
    check(inputs, grad_out, kernel_size, (1, 2), border=border)


def test_the_models_layout(target):
    inputs, grad_out = draw(target, 2, 13, 7, 12, 16, dtype=torch.bfloat16)
    check([torch.stack(inputs, dim=3)], grad_out)


def test_keys_and_values_packed_apart_from_queries(target):
    (q, k, v), grad_out = draw(target, 2, 4, 5, 3, 8)
    check([q, *torch.stack([k, v], dim=3).unbind(3)], grad_out)


@pytest.mark.parametrize("border", ["zeros", "mask"])
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (2, 1), (3, 3)], ids=str)
def test_map_smaller_than_the_window(target, size, border):
    check(*draw(target, 2, *size, 3, 8), dilations=(1, 4, 2**31 - 1), border=border)


@pytest.mark.parametrize("shape", [(0, 4, 4, 3, 8), (2, 0, 4, 3, 8)], ids=str)
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_empty(target, shape, backend):
    function = functools.partial(dilated_attention, backend=backend)
    assert [x.shape for x in outputs_and_gradients(function, *draw(target, *shape))] == [shape] * 4


def test_gradient_of_a_sum(target):
    inputs, grad_out = draw(target, 1, 4, 5, 3, 8)
    check(inputs, grad_out.new_ones(()).expand_as(grad_out))


def test_keys_broadcast_over_the_batch(target):
    (q, k, v), grad_out = draw(target, 2, 4, 5, 3, 8)
    check([q, k[:1].expand_as(k), v], grad_out)


@pytest.mark.parametrize("border", ["zeros", "mask"])
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_logits_past_the_range_of_fp16(target, backend, border):
    (q, k, v), grad_out = draw(target, 1, 4, 4, 3, 16, dtype=torch.float16)
    inputs = [q * 400, k * 400, v]
    assert (inputs[0].float() * inputs[1]).sum(-1).abs().max() / 4 > 65504
    function = functools.partial(dilated_attention, border=border)
    ours = outputs_and_gradients(functools.partial(function, backend=backend), inputs, grad_out)
    exact = outputs_and_gradients(
        functools.partial(function, backend="reference"), inputs, grad_out, torch.float64
    )
    torch.testing.assert_close(ours, [x.half() for x in exact])


def test_masked_corner_whose_logits_are_all_very_negative(target):
    (q, _, v), grad_out = draw(target, 1, 2, 2, 3, 8)
    q = torch.full_like(q, 1e3)
    results = outputs_and_gradients(functools.partial(fused, border="mask"), [q, -q, v], grad_out)
    assert all(x.isfinite().all() for x in results)
    torch.testing.assert_close(results[0][0, 0, 0, 0], v[0, :, :, 0].mean((0, 1)))


def test_a_nan_stays_in_its_own_image(target):
    inputs, grad_out = draw(target, 3, 3, 3, 3, 8)
    clean = outputs_and_gradients(fused, inputs, grad_out)
    for x in (*inputs, grad_out):
        x[1] = torch.nan
    results = outputs_and_gradients(fused, inputs, grad_out)
    assert all(x[1].isnan().all() for x in results)
    assert_same_bits([x[::2] for x in results], [x[::2] for x in clean])


def test_cpu_bits_do_not_depend_on_the_thread_count(cpu, thread_count):
    inputs, grad_out = draw(cpu, 2, 21, 23, 6, 16)
    results = []
    for threads in (1, 3):
        thread_count(threads)
        results.append(outputs_and_gradients(fused, inputs, grad_out))
    assert_same_bits(*results)


@pytest.mark.parametrize("border", ["zeros", "mask"])
def test_reference_passes_gradcheck(border):
    qkv = torch.randn(1, 3, 4, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    function = functools.partial(dilated_attention_packed, dilations=(1, 2), border=border)
    assert torch.autograd.gradcheck(function, [qkv])


def test_reference_mask_is_dense_attention_over_the_window():
    q, k, v = torch.randn(3, 1, 5, 6, 1, 4, dtype=torch.float64)
    steps = torch.cartesian_prod(torch.arange(5), torch.arange(6))
    steps = (steps[:, None] - steps).abs()
    allowed = ((steps % 2 == 0) & (steps <= 4)).all(-1)
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.view(1, 30, 4) for x in (q, k, v)), attn_mask=allowed
    )
    ours = dilated_attention(q, k, v, kernel_size=5, dilations=(2,), border="mask")
    torch.testing.assert_close(ours.view(1, 30, 4), dense)
