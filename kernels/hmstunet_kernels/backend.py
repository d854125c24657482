"""Which implementation of an op runs on a device, and why."""

import functools
import importlib.util
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, get_args

import torch

from . import native

Backend = Literal["auto", "fused", "reference"]
Op = Literal["attention", "aggregation", "sinkhorn", "depthwise"]

_BACKENDS = get_args(Backend)
_KERNELS: dict[Op, dict[str, str]] = {
    "attention": {"cuda": "Triton", "cpu": "C++"},
    "aggregation": {"cuda": "CUDA"},
    "sinkhorn": {"cuda": "CUDA", "cpu": "C++"},
    "depthwise": {"cuda": "Triton", "cpu": "C++"},
}
# cuDNN may beat this kernel, so "auto" leaves it alone until a GPU timing says otherwise.
_ONLY_ON_REQUEST = (("depthwise", "cuda"),)
_import = functools.cache(importlib.import_module)


class BackendUnavailableError(RuntimeError):
    """`backend="fused"` was asked for where the kernel cannot run."""


@dataclass(frozen=True)
class OpStatus:
    """What `backend="auto"` does with one op on one device."""

    op: Op
    backend: Literal["fused", "reference"]
    reason: str
    has_kernel: bool
    """Whether the op has a kernel for this kind of device."""
    can_fuse: bool
    """Whether `backend="fused"` works."""


def kernel_family(device: torch.device) -> str:
    """Whose kernels take this device's tensors."""
    return device.type


def launcher(package: str, device: torch.device) -> ModuleType:
    """An op's `cpu` or `gpu` module. The latter imports Triton, which a CPU-only install lacks."""
    return _import(f"{package}.{'cpu' if kernel_family(device) == 'cpu' else 'gpu'}")


def check_backend(backend: Backend) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {backend!r}")


def backend_for(op: Op, backend: Backend, device: torch.device) -> Backend:
    """The backend that a module passes to `op`: its "fused" demands only kernels that exist."""
    check_backend(backend)
    family = kernel_family(device)
    if family not in _KERNELS[op] or (backend == "auto" and (op, family) in _ONLY_ON_REQUEST):
        return "reference"
    return backend


def use_fused(
    op: Op, backend: Backend, device: torch.device, dtype: torch.dtype, limit: str | None = None
) -> bool:
    """Whether this call runs the kernel. `limit` says how its arguments exceed the kernel's."""
    if backend != "fused" and backend_for(op, backend, device) == "reference":
        return False
    if dtype not in native.DTYPE_CODES:
        limit = f"it takes float32, bfloat16 or float16, got {dtype}"
    reason = _obstacle(op, device) or limit
    if reason is None:
        return True
    if backend == "fused":
        raise BackendUnavailableError(f"the fused {op} kernel cannot run: {reason}")
    if kernel_family(device) == "cuda" and not torch.compiler.is_compiling():
        _warn_once(f"hmstunet_kernels: {op} falls back to its slower reference: {reason}")
    return False


def op_status(device: torch.device | str) -> list[OpStatus]:
    """Each op's backend on `device`, with the reason."""
    device = torch.empty(0, device=device).device  # Gives a bare "cuda" its index.
    family = kernel_family(device)
    statuses = []
    for op, kernels in _KERNELS.items():
        if reason := _obstacle(op, device):
            statuses.append(OpStatus(op, "reference", reason, family in kernels, False))
        elif (op, family) in _ONLY_ON_REQUEST:
            reason = "its kernel is not yet measured against cuDNN; backend='fused' runs it"
            statuses.append(OpStatus(op, "reference", reason, True, True))
        else:
            statuses.append(OpStatus(op, "fused", f"{kernels[family]} kernel", True, True))
    return statuses


@torch.compiler.assume_constant_result
def _obstacle(op: Op, device: torch.device) -> str | None:
    family = kernel_family(device)
    if family not in _KERNELS[op]:
        return f"it has no {family} kernel"
    return toolchain_problem(_KERNELS[op][family], device)


@functools.cache
def toolchain_problem(language: str, device: torch.device) -> str | None:
    """Why kernels written in `language` cannot run on `device`, or None if they can."""
    if language != "C++":
        if torch.version.hip:
            return "AMD GPUs are not supported"
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"it needs compute capability 8.0 or later, and this GPU has {major}.{minor}"
    if language == "Triton":
        return None if importlib.util.find_spec("triton") else "Triton is not installed"
    try:
        extension = native.extension()
    except ImportError as error:
        return f"the extension does not load ({error}); on Linux, {native.REBUILD}"
    if language == "CUDA" and (problem := extension.cuda_problem(device.index)):
        return f"{problem}; {native.REBUILD}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
