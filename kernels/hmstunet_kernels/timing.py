"""Timing contestants side by side. `tune`, `doctor` and the benchmarks share it."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

_MOST_ROUNDS = 100


def seconds_of(function: Callable[[], object], device: torch.device) -> float:
    """One call, from a cold L2 cache. A GPU is timed by its own clock."""
    filler = _cache_filler(device)
    if device.type != "cuda":
        filler.add_(1)
        start = time.perf_counter()
        function()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.add_(1)  # The host queues the call meanwhile, so the GPU does not wait for it.
        begin.record()
        function()
        end.record()
        end.synchronize()
    return begin.elapsed_time(end) / 1e3


def interleaved(
    contestants: Mapping[str, Callable[[], object]],
    device: torch.device,
    seconds: float,
    fewest_rounds: int = 5,
) -> dict[str, list[float]]:
    """Each contestant's time in each round, for about `seconds` in all. They must be warm.

    Every round runs all of them, and every other round in reverse, so a drift in the machine's
    speed falls on all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    deadline = time.perf_counter() + seconds
    for index in range(_MOST_ROUNDS):
        if index >= fewest_rounds and time.perf_counter() > deadline:
            break
        for name in list(contestants)[:: -1 if index % 2 else 1]:
            times[name].append(seconds_of(contestants[name], device))
    return times


def paired_ratios(slower: Sequence[float], faster: Sequence[float]) -> list[float]:
    """The quartiles of the rounds' ratios: lower, median and upper."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return statistics.quantiles(ratios, n=4, method="inclusive") if ratios[1:] else ratios * 3


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        size = 4 * torch.cuda.get_device_properties(device).L2_cache_size
    else:
        size = torch.get_num_threads() << 22  # Twice the largest L2 of a server's core.
    return torch.zeros(size // 4, device=device)
