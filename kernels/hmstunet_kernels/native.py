"""The compiled extension, and how tensors cross into it.

The extension knows nothing of torch: it takes addresses, sizes, a device index and a stream.
Callers validate first, and keep every tensor alive until the call returns.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

# The values of `DType` in csrc/common.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

REBUILD = (
    "rebuild from the source folder with "
    "`CUDA_HOME=/path/to/cuda pip install --force-reinstall --no-deps --no-cache-dir .`"
)


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module("hmstunet_kernels._native")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def queue(device: torch.device) -> tuple[int, int]:
    """The device index and torch's current stream on it."""
    return device.index, torch.cuda.current_stream(device).cuda_stream
