import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hmstunet_kernels import sinkhorn
from hmstunet_kernels.sinkhorn import launch
from tests.support.accuracy import assert_same_bits, assert_within_rule, golden
from tests.support.layouts import LAYOUTS

from .cases import EVERY_PLAN


@pytest.fixture(
    params=[case for case in EVERY_PLAN if case.op.name == "sinkhorn"],
    ids=lambda case: f"{case.family}-{case.plan}",
)
def solver(request):
    """Each implementation in turn."""
    with request.param.activate() as active:
        yield active


def draw(device, counts, height, width, stride=8, margin=0):
    """(density, points, offsets). Points reach `margin` pixels outside the map."""
    size = torch.tensor([width, height]) * stride
    points = torch.rand(sum(counts), 2) * (size + 2 * margin) - margin
    offsets = torch.tensor([0, *itertools.accumulate(counts)])
    return [x.to(device) for x in (torch.rand(len(counts), height, width), points, offsets)]


def check(density, points, offsets, **options):
    assert_within_rule(
        sinkhorn(density, points, offsets, **options, backend="fused"),
        sinkhorn(density, points, offsets, **options, backend="reference"),
        sinkhorn(density.double(), points, offsets, **options, backend="reference"),
    )


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_golden(solver, backend):
    g = golden("transport", solver.device)
    z = g["density"][:, 0]
    beta, cost = sinkhorn(z, g["points"], g["offsets"], backend=backend)
    mass, inner = z.sum((1, 2), keepdim=True), (beta * z).sum((1, 2), keepdim=True)
    gradient, expected = (mass * beta - inner) / (mass**2 + 1e-8), g["grad_density"][:, 0]
    torch.testing.assert_close(cost, g["cost"], rtol=2e-5, atol=0)
    # The published fp32 solver is itself 2.2e-5 from the float64 result, which we are held to.
    assert ((gradient - expected).abs().amax((1, 2)) <= 3e-5 * expected.abs().amax((1, 2))).all()
    exact, _ = sinkhorn(z.double(), g["points"], g["offsets"], backend="reference")
    assert (beta - exact).abs().max() <= 1e-6 * exact.abs().max()


@given(data=st.data())
def test_accuracy_on_drawn_cases(solver, data):
    torch.manual_seed(0)
    stride = data.draw(st.sampled_from([8, 1, 4, 16]))
    inputs = draw(
        solver.device,
        # An image has one cost, and PyTorch's error on one or two numbers is mostly luck.
        counts=4 * data.draw(st.lists(st.integers(0, 60), min_size=1, max_size=3)),
        height=data.draw(st.integers(1, 24)),
        width=data.draw(st.integers(1, 24)),
        stride=stride,
        margin=data.draw(st.sampled_from([0, 50])),
    )
    check(
        *(LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x) for x in inputs),
        stride=stride,
        reg=data.draw(st.sampled_from([10.0, 2.5, 40.0])),
        iterations=data.draw(st.sampled_from([7, 1, 100])),
    )


def test_images_with_no_points_give_zeros(solver):
    inputs = draw(solver.device, [0, 9, 0], 9, 11)
    check(*inputs)
    for batch in (inputs, draw(solver.device, [0, 0, 0], 9, 11)):
        beta, cost = sinkhorn(*batch, backend="fused")
        assert not beta[::2].any() and not cost[::2].any()


def test_empty_batch(solver):
    beta, cost = sinkhorn(*draw(solver.device, [], 4, 4), backend="fused")
    assert beta.shape == (0, 4, 4) and cost.shape == (0,)


def test_repeated_points(solver):
    density, points, offsets = draw(solver.device, [60], 12, 12)
    points[:44] = points[0].clone()
    check(density, points, offsets)


def test_points_far_outside_the_map(solver):
    density, points, offsets = draw(solver.device, [12], 12, 12)
    points[:4] = torch.tensor([[3978.0, 5], [-40, -3], [3e38, 3e38], [20, -1e30]])
    check(density, points, offsets)


def test_a_density_of_zeros(solver):
    density, points, offsets = draw(solver.device, [12], 12, 12)
    check(density * 0, points, offsets)


def test_a_nan_density_stays_in_its_own_image(solver):
    density, points, offsets = draw(solver.device, [5, 5], 9, 9)
    density[0, 0, 0] = torch.nan
    _, cost = sinkhorn(density, points, offsets, backend="fused")
    assert cost.isnan().tolist() == [True, False]


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_rows_that_no_image_owns_are_ignored(solver, backend):
    density, points, offsets = draw(solver.device, [7, 12], 9, 11)
    padded = torch.nn.functional.pad(points, (0, 0, 3, 20), value=torch.nan)
    torch.testing.assert_close(
        sinkhorn(density, padded, offsets + 3, backend=backend),
        sinkhorn(density, points, offsets, backend=backend),
    )


def test_padding_does_not_change_the_plan(gpu, monkeypatch):
    """A CUDA graph pads the points to thousands of rows."""
    plans, solve = [], launch.solve
    monkeypatch.setattr(launch, "solve", lambda *args: plans.append(args[1]) or solve(*args))
    density, points, offsets = draw(gpu.device, [7], 9, 11)
    for rows in (0, 8192):
        sinkhorn(density, torch.nn.functional.pad(points, (0, 0, 0, rows)), offsets, iterations=1)
    assert plans == ["one_block", "one_block"]


@pytest.mark.sanitize
def test_more_points_than_shared_memory_holds(solver):
    check(*draw(solver.device, [4000, 30], 80, 80), iterations=3)


@pytest.mark.sanitize
def test_a_map_wider_than_a_block(solver):
    check(*draw(solver.device, [300], 2, 1100), iterations=3)


def test_computes_in_fp32_under_autocast(solver):
    density, points, offsets = draw(solver.device, [20], 9, 9)
    for backend in ("fused", "reference"):
        expected = sinkhorn(density.bfloat16().float(), points, offsets, backend=backend)
        with torch.autocast(solver.device.type, torch.bfloat16):
            assert_same_bits(
                sinkhorn(density.bfloat16(), points, offsets, backend=backend), expected
            )


@pytest.mark.sanitize
@given(
    offsets=st.lists(
        st.integers(-3, 14) | st.sampled_from([-(2**63), 2**40]), min_size=4, max_size=4
    ),
    value=st.sampled_from([torch.nan, torch.inf, -torch.inf, 1e38]),
)
def test_gpu_stays_in_bounds_whatever_the_values(gpu, offsets, value):
    """The sanitizers run this too. An image whose points are sound is not harmed by the others'."""
    density, points, sound = draw(gpu.device, [3, 4, 3], 9, 9)
    expected = sinkhorn(density, points, sound, iterations=2, backend="fused")
    points[4] = value
    sinkhorn(density, points, sound.new_tensor(offsets), iterations=2, backend="fused")
    results = sinkhorn(density, points, sound, iterations=2, backend="fused")
    assert_same_bits([x[::2] for x in results], [x[::2] for x in expected])


@pytest.mark.parametrize("height", [40, 5])
def test_cpu_bits_do_not_depend_on_the_thread_count(cpu, thread_count, height):
    density, points, offsets = draw("cpu", [2100, 40], height, 37, margin=20)
    results = []
    for threads in (1, 2, 5):
        thread_count(threads)
        results.append(sinkhorn(density, points, offsets, iterations=10, backend="fused"))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])
