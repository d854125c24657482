"""How the kernels' time changes with ten times the work, and with one thread."""

import functools

import pytest
import torch

from benchmarks.calls import call_of, random
from benchmarks.shapes import ON_GPU, Images, crowd
from hmstunet_kernels import depthwise_conv_norm, dilated_attention_packed, sinkhorn


def attention(size):
    qkv, grad_out = random(*size.at(8), 3, 12, 16), random(*size.at(8), 12, 16)
    return call_of(dilated_attention_packed, [qkv], grad_out, "both")


def copy(size):
    """A control. It only fills a fresh buffer, of the size of attention's gradient."""
    qkv = random(*size.at(8), 3, 12, 16)
    return lambda: [qkv.clone()]


def depthwise(size):
    x, grad_out = random(2, *size.at(8), 192)
    function = functools.partial(depthwise_conv_norm, backend="fused")
    return call_of(function, [x, random(192, 1, 7, 7), *random(3, 192)], grad_out, "both")


def solver(size):
    points = crowd(size, size.height * size.width // 400)
    return functools.partial(sinkhorn, random(*size.at(8)).abs(), *points)


@pytest.mark.parametrize("rival", ["one thread", "ten times"])
@pytest.mark.parametrize("kernel", [attention, depthwise, solver, copy])
def test_scaling(request, measure, kernel, rival):
    if request.config.getoption("shapes") in ("quick", "large"):
        pytest.skip("scaling is in the longer sets")
    if rival == "one thread" and ON_GPU:
        pytest.skip("threads are the CPU's")
    threads, usual = torch.get_num_threads(), Images(8, 512, 512)

    def build():
        call = kernel(Images(8, 1280, 2048) if rival == "ten times" else usual)

        def on_one_thread():
            torch.set_num_threads(1)
            try:
                return call()
            finally:
                torch.set_num_threads(threads)

        return on_one_thread if rival == "one thread" else call

    def check(outputs):
        assert all(output.isfinite().all() for output in outputs)

    measure(
        "scaling",
        build,
        check,
        ours=lambda: kernel(usual),
        input=kernel.__name__.replace("solver", "sinkhorn"),
    )
