"""Streams, devices and CUDA graphs. Most of this needs a GPU."""

import pytest
import torch

from harness import emulator
from harness.routing import cpu_as_gpu
from hmstunet_kernels import aggregate_kernels, sinkhorn
from tests.support.accuracy import assert_same_bits
from tests.support.targets import HAS_GPU

from .cases import EVERY_PLAN
from .test_dynamic_conv import draw as draw_gates
from .test_sinkhorn import draw as draw_transport

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(params=[case for case in EVERY_PLAN if case.family == "gpu"], ids=str)
def job(request):
    """(a function from tensors to tensors, a function that draws them on a device)."""
    case, samples = request.param, {}

    def run(*tensors):
        device = tensors[0].device
        if device not in samples:
            samples[device] = case.sample(torch.float32, device)
        given = iter(tensors)
        inputs = [x if x is None else next(given) for x in samples[device].inputs]
        return samples[device].run(case.plan, inputs)

    return run, lambda device: [x for x in case.inputs(device) if x is not None]


@needs_gpu
def test_cuda_graph(job):
    run, draw = job
    static, graph = draw("cuda"), torch.cuda.CUDAGraph()
    run(*static)  # Compiles the kernels.
    with torch.cuda.graph(graph):
        results = run(*static)
    fresh = draw("cuda")
    for target, source in zip(static, fresh, strict=True):
        target.copy_(source)
    graph.replay()
    torch.testing.assert_close(results, run(*fresh))


@needs_gpu
def test_launches_wait_their_turn_on_the_current_stream(job):
    run, draw = job
    inputs = draw("cuda")
    expected, late = run(*inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on another stream would still see the zeros.
        results = run(*(x.copy_(source) for x, source in zip(late, inputs, strict=True)))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_device(job):
    run, draw = job
    inputs = draw("cuda:0")
    expected, results = run(*inputs), run(*(x.to("cuda:1") for x in inputs))
    assert torch.cuda.current_device() == 0
    assert all(x.device.index == 1 for x in results)
    torch.testing.assert_close(results, expected, check_device=False)


@pytest.mark.skipif(HAS_GPU, reason="the tests above run on the real device")
class TestEmulatedDevices:
    def test_launches_go_to_the_given_device_and_stream_and_open_no_other(self):
        emulator.state()
        with cpu_as_gpu(emulator.extension(), queue=(1, 0x1230)):
            aggregate_kernels(*draw_gates("cpu", 1, 2, 3, 4, 1)[0], backend="fused")
        assert emulator.state() == (1, 0x1230, 0b10)

    def test_large_shared_memory_is_enabled_on_each_device(self):
        inputs, results = draw_transport("cpu", [20], 80, 80), []
        for device in (0, 1):
            with cpu_as_gpu(emulator.extension(), queue=(device, 0x40)):
                results.append(sinkhorn(*inputs, iterations=1, backend="fused"))
            assert emulator.state()[:2] == (device, 0x40)
        assert_same_bits(*results)

    def test_a_cuda_error_raises(self):
        with (
            cpu_as_gpu(emulator.extension(), queue=(7, 0)),
            pytest.raises(RuntimeError, match="cudaSetDevice failed: invalid device"),
        ):
            sinkhorn(*draw_transport("cpu", [2], 4, 4), backend="fused")
