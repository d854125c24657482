"""The benchmarked device, its copy bandwidth, and what a call costs in host time and memory."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import torch

from hmstunet.devices import pick_device
from hmstunet_kernels.timing import seconds_of

DEVICE = pick_device()


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def host_seconds(function: Callable[[], object]) -> float:
    """How long Python takes to queue a call on a GPU, which is what an eager model pays."""
    times = []
    for _ in range(20):
        wait()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written in a second by a copy that no cache holds."""
    source, target = torch.ones(2, 2**26, device=DEVICE)
    times = [seconds_of(lambda: target.copy_(source), DEVICE) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)


def with_peak_bytes[T](function: Callable[[], T]) -> tuple[T, int]:
    """A call's result, and the most that it had allocated at once on top of what there was."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate((event.nbytes() for event in events), initial=0))
