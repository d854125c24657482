"""The places where an op's kernels can run in a test."""

import contextlib
import os
from dataclasses import dataclass
from unittest import mock

import torch

from harness import emulator
from harness.routing import cpu_as_gpu
from hmstunet_kernels import native

HAS_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Target:
    """The "cpu" kernels, or the "gpu" ones: on the device if there is one, else emulated."""

    family: str

    @property
    def emulated(self):
        return self.family == "gpu" and not HAS_GPU

    @property
    def device(self):
        return torch.device("cuda", 0) if self.family == "gpu" and HAS_GPU else torch.device("cpu")

    @contextlib.contextmanager
    def activate(self):
        with contextlib.ExitStack() as stack:
            if self.emulated:
                stack.enter_context(cpu_as_gpu(emulator.extension()))
            elif self.family == "cpu" and "HMSTUNET_TEST_EXTENSION" in os.environ:
                stack.enter_context(mock.patch.object(native, "extension", emulator.extension))
            stack.enter_context(_new_buffers_are_nan())
            yield self


@contextlib.contextmanager
def _new_buffers_are_nan():
    """In deterministic mode `torch.empty` fills with NaN, so that an unwritten output shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
