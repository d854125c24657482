"""The compiled extension, and how tensors cross into it.

The extension knows nothing of torch: it takes addresses, sizes, a device index and a stream, each
under its name. Callers validate first.
"""

import contextlib
import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# The values of `DType` in csrc/common/types.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

REBUILD = (
    "rebuild from the source folder with "
    "`CUDA_HOME=/path/to/cuda pip install --force-reinstall --no-deps --no-cache-dir .`"
)


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module("hmstunet_kernels._native")


def call(entry: str, **fields: Any) -> int:
    """Call an entry point of csrc/*/entries.cpp. A tensor crosses as its address, and None as 0."""
    plain = dict(fields)  # `fields` keeps every tensor alive until the call returns.
    for name, value in fields.items():
        if type(value) is int:
            continue
        if isinstance(value, Tensor):
            plain[name] = value.data_ptr()
        elif value is None:
            plain[name] = 0
        elif type(value) is torch.dtype:
            plain[name] = DTYPE_CODES[value]
    return int(getattr(extension(), entry)(**plain))


def launch(entry: str, device: torch.device, **fields: Any) -> None:
    """Call an entry point that launches CUDA kernels, on torch's current stream of `device`."""
    with current_device(device):
        call(entry, **queue(device), **fields)


def queue(device: torch.device) -> dict[str, int]:
    return {"device": device.index, "stream": torch.cuda.current_stream(device).cuda_stream}


def current_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU current. torch switches back without opening a context on the earlier one."""
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()
