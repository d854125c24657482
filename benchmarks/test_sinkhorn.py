"""The Sinkhorn solver alone, and the whole loss with its backward. Both are always fp32."""

import functools

import pytest

from benchmarks import networks, rivals
from benchmarks.calls import assert_same, call_of, random
from benchmarks.shapes import crowd
from hmstunet_kernels import sinkhorn

pytestmark = pytest.mark.parametrize("rival", ["fused", "published", "reference", "compiled"])
fused = functools.partial(sinkhorn, backend="fused")


@pytest.fixture
def problem(size):
    points, offsets = crowd(size)
    return random(*size.at(8)).abs() / 4, points, offsets, int(offsets.diff().max())


def test_sinkhorn(measure, problem, rival):
    *inputs, longest = problem
    solve = fused if rival == "fused" else rivals.solver(rival, longest)
    measure(
        "sinkhorn",
        lambda: functools.partial(solve, *inputs),
        lambda actual: assert_same(actual, fused(*inputs), 1e-3),
        ours=lambda: functools.partial(fused, *inputs),
        replay=rival != "published",  # It reads values back to the host.
        passes="both",  # It has no backward: its result is the gradient.
    )


def test_loss(measure, problem, rival):
    density, points, offsets, longest = problem

    def build(name=rival):
        loss = networks.loss_of(name, longest)
        one = density.new_ones(())
        return call_of(lambda z: loss(z, points, offsets).total, [density[:, None]], one, "both")

    def check(actual):
        assert_same(actual, build("fused")(), 1e-3)

    options = {"ours": lambda: build("fused"), "replay": rival != "published"}
    measure("loss", build, check, **options, passes="both")
