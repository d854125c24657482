import functools
import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hmstunet_kernels import choices, convnext_block
from hmstunet_kernels.convnext_block.declaration import CONVNEXT_BLOCK, GPU_PLANS, Shape
from hmstunet_kernels.convnext_block.op import Stream, advance
from hmstunet_kernels.convnext_block.reference import Weights
from tests.support.accuracy import (
    FLOAT_DTYPES,
    assert_accurate,
    assert_same_bits,
    outputs_and_gradients,
    random,
)
from tests.support.layouts import LAYOUTS
from tests.support.targets import Target

fused = functools.partial(convnext_block, backend="fused")
reference = functools.partial(convnext_block, backend="reference")
SMALL = Shape(2, 3, 5, channels=16, hidden=48, kernel_size=3)


@pytest.fixture(params=["cpu-simd", *(f"gpu-{plan}" for plan in ("A", "C", "D"))])
def plan(request):
    """Between them, these plans have every stage of the MLP. test_plans.py runs them all."""
    family, name = request.param.split("-")
    with Target(family).activate() as target, choices.forcing("convnext_block", name):
        yield target


def draw(device, shape):
    """([x, the weights], grad_out), in values that bf16 holds."""
    inputs = CONVNEXT_BLOCK.draw(shape, torch.float32)
    inputs = [x if x is None else x.bfloat16().to(device, torch.float32) for x in inputs]
    return inputs, random(*inputs[0].shape).bfloat16().to(device, torch.float32)


def under_autocast(function, dtype):
    def run(*inputs):
        with torch.autocast(inputs[0].device.type, dtype, enabled=dtype != torch.float32):
            return function(*inputs)

    return run


def check(inputs, grad_out, dtype=torch.float32, **options):
    ours, theirs = (
        under_autocast(functools.partial(f, **options), dtype) for f in (fused, reference)
    )
    assert_accurate(ours, theirs, inputs, grad_out)


@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_accuracy_on_drawn_cases(plan, data):
    torch.manual_seed(0)
    side = st.integers(2, 7 if plan.emulated else 23)
    shape = Shape(
        *data.draw(
            st.tuples(st.integers(2, 3), side, side, st.integers(8, 70), st.integers(8, 250))
        ),
        kernel_size=data.draw(st.sampled_from([3, 1, 5] if plan.emulated else [7, 1, 3, 5])),
        layer_scale=data.draw(st.booleans()),
    )
    inputs, grad_out = draw(plan.device, shape)
    *inputs, grad_out = (
        x if x is None else LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x)
        for x in (*inputs, grad_out)
    )
    factors = 2.0 * (torch.arange(shape.batch, device=plan.device) != 1)
    sample_scale = data.draw(st.sampled_from([None, factors]))
    check(inputs, grad_out, data.draw(st.sampled_from(FLOAT_DTYPES)), sample_scale=sample_scale)


@pytest.mark.parametrize("channels", [40, 96, 200, 400])
def test_cpu_over_several_chunks_rounds_and_bands(cpu, channels):
    check(*draw("cpu", Shape(3, 19, 21, channels, 4 * channels)))


@pytest.mark.parametrize("name", GPU_PLANS)
def test_gpu_programs_that_take_several_blocks(gpu, name, monkeypatch):
    mlp = importlib.import_module("hmstunet_kernels.convnext_block.mlp")
    monkeypatch.setattr(mlp, "PROGRAMS", 1)
    with choices.forcing("convnext_block", name):
        check(*draw(gpu.device, Shape(1, 17, 18, 96, 144, kernel_size=3)), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_timms_initial_layer_scale_does_not_underflow(plan, dtype):
    inputs, grad_out = draw(plan.device, SMALL)
    inputs[-1] = torch.full_like(inputs[-1], 1e-6)
    ours = outputs_and_gradients(under_autocast(fused, dtype), inputs, grad_out)
    exact = outputs_and_gradients(reference, inputs, grad_out, torch.float64)
    for name in ("norm_weight", "fc1_weight", "fc1_bias", "fc2_weight", "scale"):
        index = 2 + Weights._fields.index(name)
        error = (ours[index] - exact[index]).norm() / exact[index].norm()
        assert error <= 2 * torch.finfo(dtype).eps, name


def test_a_layer_scale_of_zero_still_learns(plan):
    inputs, grad_out = draw(plan.device, SMALL)
    check([*inputs[:-1], torch.zeros_like(inputs[-1])], grad_out, torch.bfloat16)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("stream_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_that_hand_on_their_copies(plan, stream_dtype, checkpointing):
    def stage(backend, x, *weights):
        stream = Stream(x)
        for block in range(3):
            options = {"eps": 1e-6, "checkpointing": checkpointing, "backend": backend}
            stream = advance(stream, Weights(*weights), None, hand_on=block < 2, **options)
        return stream.x

    (x, *weights), grad_out = draw(plan.device, SMALL)
    ours, theirs = (
        under_autocast(functools.partial(stage, backend), torch.bfloat16)
        for backend in ("fused", "reference")
    )
    assert_accurate(ours, theirs, [x.to(stream_dtype), *weights], grad_out)


def test_a_model_that_is_all_in_bf16(plan):
    inputs, grad_out = draw(plan.device, SMALL)
    assert_accurate(fused, reference, [x.bfloat16() for x in inputs], grad_out.bfloat16())


@pytest.mark.parametrize("channels", [24, 112])
def test_the_thread_count_changes_no_bit(cpu, thread_count, channels):
    case, results = draw("cpu", Shape(3, 20, 33, channels, 4 * channels)), []
    for threads in (1, 2, 5):
        thread_count(threads)
        results.append(outputs_and_gradients(fused, *case))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


def test_a_nan_stays_in_its_own_image(plan):
    inputs, grad_out = draw(plan.device, SMALL)
    run = under_autocast(fused, torch.float16)
    clean = outputs_and_gradients(run, inputs, grad_out)[:2]
    inputs[0][1] = torch.nan
    results = outputs_and_gradients(run, inputs, grad_out)[:2]
    assert all(x[1].isnan().all() for x in results)
    assert_same_bits([x[0] for x in results], [x[0] for x in clean])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gelu_near_and_far_from_zero(plan, approximate, dtype):
    inputs, grad_out = draw(plan.device, SMALL)
    inputs[6] = torch.linspace(-12, 12, SMALL.hidden, device=plan.device) ** 3 / 20
    check(inputs, grad_out, dtype, approximate=approximate)


def test_empty_batch(plan):
    out, grad_x, *rest = outputs_and_gradients(fused, *draw(plan.device, SMALL._replace(batch=0)))
    assert out.shape == grad_x.shape == (0, 3, 5, 16) and not any(grad.any() for grad in rest)


def test_the_samples_scales_have_no_gradient():
    with pytest.raises(ValueError, match="sample_scale has no gradient"):
        fused(*draw("cpu", SMALL)[0], torch.ones(2, requires_grad=True))


def test_reference_passes_gradcheck():
    inputs, _ = draw("cpu", Shape(1, 2, 3, channels=3, hidden=4, kernel_size=3))
    assert torch.autograd.gradcheck(convnext_block, [x.double().requires_grad_() for x in inputs])
