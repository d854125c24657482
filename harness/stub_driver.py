"""A Triton driver with no GPU behind it: the real launchers compile for a chosen architecture.

Launches are recorded and nothing runs. It cannot share a process with Triton's interpreter.
"""

from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget

SMALLEST_SHARED_MEMORY = 99 * 1024  # sm_86, sm_89 and sm_120.


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    function: int
    cubin: bytes
    constants: tuple


class StubDriver:
    def __init__(self, architecture):
        self.architecture = architecture
        self.launches = []
        self.binaries = []
        self.utils = self

    @classmethod
    def activate(cls, architecture):
        driver = cls(architecture)
        triton.runtime.driver.set_active(driver)
        return driver

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton caches a target per device, so each needs its own.

    def get_current_stream(self, device=None):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SMALLEST_SHARED_MEMORY}

    def load_binary(self, name, cubin, shared_bytes, device):
        self.binaries.append(cubin)
        handle = len(self.binaries)
        return handle, handle, 0, 0, 1024  # Module, function, registers, spills, most threads.

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, *arguments):
            threads, cubin = 32 * metadata.num_warps, self.binaries[function - 1]
            constants = tuple(source.constants.values())
            self.launches.append(
                Launch(
                    metadata.name, (x, y, z), threads, metadata.shared, function, cubin, constants
                )
            )

        return record
