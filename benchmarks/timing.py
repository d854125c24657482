"""Clocks, caches and memory, on the GPU if there is one."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hmstunet.devices import pick_device

T = TypeVar("T")
DEVICE = pick_device()


class _DeviceClock:
    """Seconds on the GPU's own clock. Reading it waits for the work that is queued."""

    __name__ = "cuda_events"

    def __init__(self) -> None:
        self.seconds = 0.0
        self.last: Any = None

    def __call__(self) -> float:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        # Events give a float32, so only the time between neighbours is exact enough.
        self.seconds += self.last.elapsed_time(event) / 1e3 if self.last else 0
        self.last = event
        return self.seconds


clock: Callable[[], float] = _DeviceClock() if DEVICE.type == "cuda" else time.perf_counter


@functools.cache
def _cache_filler() -> torch.Tensor:
    if DEVICE.type == "cuda":
        size = 2 * torch.cuda.get_device_properties(DEVICE).L2_cache_size
    else:
        size = torch.get_num_threads() << 22  # Twice the largest L2 of a server's core.
    return torch.zeros(size // 4, device=DEVICE)


def empty_the_l2() -> None:
    _cache_filler().add_(1)


def seconds_of(function: Callable[[], object]) -> float:
    start = clock()
    function()
    return clock() - start


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written in a second by a copy that no cache holds."""
    source, target = torch.ones(2, 2**26, device=DEVICE)
    times = [seconds_of(lambda: target.copy_(source)) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)


def with_peak_bytes(function: Callable[[], T]) -> tuple[T, int]:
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
