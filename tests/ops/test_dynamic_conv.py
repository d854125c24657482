import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hmstunet_kernels import aggregate_kernels, dynamic_conv2d
from hmstunet_kernels.dynamic_conv.reference import aggregate_reference
from tests.support.accuracy import (
    FLOAT_DTYPES,
    assert_accurate,
    assert_within_rule,
    golden,
    outputs_and_gradients,
    random,
)
from tests.support.layouts import LAYOUTS

fused = functools.partial(aggregate_kernels, backend="fused")
NAMES = ["x", "weight", "kernel_gate", "spatial_gate", "in_gate", "out_gate"]


def draw(device, batch, n, out_channels, in_channels, k, dtype=torch.float32):
    """([weight, the four gates], grad_out)."""
    new = functools.partial(random, dtype=dtype, device=device)
    gates = [
        new(batch, n).softmax(1),
        new(batch, k, k).sigmoid() if k > 1 else None,
        new(batch, in_channels).sigmoid(),
        new(batch, out_channels).sigmoid(),
    ]
    shape = (out_channels, in_channels, k, k)
    return [new(n, *shape), *gates], new(batch, *shape)


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("name", ["dynamic_conv_1x1", "dynamic_conv_3x3"])
def test_golden(target, name, backend):
    g = golden(name, target.device)
    function = functools.partial(dynamic_conv2d, backend=backend)
    results = outputs_and_gradients(function, [g[key] for key in NAMES], g["grad_out"])
    expected = [g["out"], *(g[f"grad_{key}"] for key in NAMES)]
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6 * theirs.abs().max().item())


@pytest.mark.sanitize
@given(data=st.data())
def test_accuracy_on_drawn_cases(target, data):
    torch.manual_seed(0)
    inputs, grad_out = draw(
        target.device,
        batch=data.draw(st.integers(1, 10)),
        n=data.draw(st.integers(1, 8)),
        out_channels=data.draw(st.integers(1, 35)),
        in_channels=data.draw(st.sampled_from([8, 24]) | st.integers(1, 19)),
        k=data.draw(st.sampled_from([1, 3, 5])),
        dtype=data.draw(st.sampled_from(FLOAT_DTYPES)),
    )
    *inputs, grad_out = (
        x if x is None else LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x)
        for x in (*inputs, grad_out)
    )
    assert_accurate(fused, aggregate_reference, inputs, grad_out)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(9, 4, 20, 136, 1), (2, 8, 17, 16, 3), (1, 3, 5, 3, 7)], ids=["wide", "n=8", "odd"]
)
@pytest.mark.sanitize
def test_several_tiles(target, shape, dtype):
    assert_accurate(fused, aggregate_reference, *draw(target.device, *shape, dtype))


def test_gradient_of_a_sum(target):
    inputs, grad_out = draw(target.device, 2, 4, 8, 8, 3)
    assert_accurate(fused, aggregate_reference, inputs, grad_out.new_ones(()).expand_as(grad_out))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_gates_and_weight_of_different_dtypes(target, dtype):
    inputs, grad_out = draw(target.device, 3, 4, 8, 16, 3)
    inputs[2:] = [x.to(dtype) for x in inputs[2:]]  # As CUDA's autocast leaves them.

    def run(backend, *xs):
        with torch.autocast(target.device.type, dtype):
            return aggregate_kernels(*xs, backend=backend)

    grad_out = grad_out.to(dtype)
    ours = outputs_and_gradients(functools.partial(run, "fused"), inputs, grad_out)
    assert [x.dtype for x in ours] == [dtype, *(x.dtype for x in inputs)]
    assert_within_rule(
        ours,
        outputs_and_gradients(functools.partial(run, "reference"), inputs, grad_out),
        outputs_and_gradients(aggregate_reference, inputs, grad_out, torch.float64),
    )


@given(
    batch=st.integers(1, 3),
    k=st.sampled_from([1, 3, 5]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 3),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_each_sample_is_convolved_with_its_kernel(
    target, batch, k, size, stride, dilation, memory_format
):
    torch.manual_seed(0)
    inputs, _ = draw(target.device, batch, 2, 3, 5, k)
    x = random(batch, 5, *size, device=target.device).contiguous(memory_format=memory_format)

    def one_by_one(x, *rest):
        pairs = zip(x, aggregate_reference(*rest), strict=True)
        return torch.stack(
            [F.conv2d(a, w, None, stride, dilation * (k // 2), dilation) for a, w in pairs]
        )

    grad_out = torch.randn_like(one_by_one(x, *inputs))
    ours = functools.partial(dynamic_conv2d, stride=stride, dilation=dilation, backend="fused")
    results = outputs_and_gradients(ours, [x, *inputs], grad_out)
    exact = outputs_and_gradients(one_by_one, [x, *inputs], grad_out, torch.float64)
    assert results[0].is_contiguous(memory_format=memory_format)
    for a, b in zip(results, exact, strict=True):
        torch.testing.assert_close(a, b.float(), rtol=0, atol=1e-5 * b.abs().max().item())


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("k", [1, 3])
def test_empty_batch(target, k, backend):
    inputs, _ = draw(target.device, 0, 4, 6, 8, k)
    x, grad_out = (random(0, channels, 5, 5, device=target.device) for channels in (8, 6))
    function = functools.partial(dynamic_conv2d, backend=backend)
    out, _, grad_weight, *_ = outputs_and_gradients(function, [x, *inputs], grad_out)
    assert out.shape == grad_out.shape
    assert (grad_weight == 0).all()


@pytest.mark.parametrize("k", [1, 3])
def test_reference_passes_gradcheck(k):
    inputs, _ = draw("cpu", 2, 2, 2, 3, k, torch.float64)
    inputs = [
        x if x is None else x.requires_grad_() for x in (torch.randn(2, 3, 3, 4).double(), *inputs)
    ]
    assert torch.autograd.gradcheck(dynamic_conv2d, inputs)
