"""Choosing a device, and working as one of torchrun's processes."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from hmstunet.console import log
from hmstunet.errors import HMSTUNetError, InputError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`. "auto" is this process's GPU if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = accelerator is not None and accelerator.type == device.type
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if not present or index >= torch.accelerator.device_count():
        raise InputError(f"PyTorch sees no device {device.type}:{index}; try --device cpu")
    return torch.device(device.type, index)


@dataclass(frozen=True)
class World:
    """This process's place among those of one job. The default is a process on its own."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main[T](self, function: Callable[[], T]) -> T:
        """Call a function on rank 0. Every process gets its result, or raises its error."""
        outcome: list[T | Exception] = []
        try:
            outcome += [function()] if self.is_main else []
        except (HMSTUNetError, OSError) as error:
            outcome.append(error)
        [result] = self.gather(outcome)[0]
        if isinstance(result, Exception):
            raise result
        return result

    def any(self, flag: bool) -> bool:
        """Whether any process raised the flag. It goes between hosts, so no GPU is waited for."""
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes)
        return bool(votes)


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """Join torchrun's process group, if there is one. Other ranks than 0 then show only errors."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    world = World(dist.get_rank(), dist.get_world_size())
    if not world.is_main:
        log.setLevel(logging.ERROR)
    with warnings.catch_warnings():
        # It compares even the strides of axes of size 1, which channels-last weights have.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        yield world
    # Not after an error: the others may be in a collective, and this would wait for them for ever.
    # torchrun stops them once this process has ended.
    dist.destroy_process_group()
