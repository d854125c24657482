"""Which plan of an op runs on a device, and why."""

import functools
import importlib.util
import warnings
from types import ModuleType
from typing import Any, Literal, get_args

import torch

from . import choices, native
from .checks import is_training
from .declaration import REFERENCE, Inputs, Language, Op, Problem

Backend = Literal["auto", "fused", "reference"]

_BACKENDS = get_args(Backend)
_ALL_DROPPED = "each of its plans failed `tune`'s check on this device"
_import = functools.cache(importlib.import_module)


class BackendUnavailableError(RuntimeError):
    """`backend="fused"` was asked for where the kernel cannot run."""


def kernel_family(device: torch.device) -> str:
    """Whose kernels take this device's tensors."""
    return device.type


def launcher(package: str, device: torch.device) -> ModuleType:
    """An op's `cpu` or `gpu` module. The latter imports Triton, which a CPU-only install lacks."""
    return _import(f"{package}.{'cpu' if kernel_family(device) == 'cpu' else 'gpu'}")


def check_backend(backend: Backend) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be 'auto', 'fused' or 'reference', got {backend!r}")


def choose[Shape: tuple[Any, ...]](
    op: Op[Shape], shape: Shape, inputs: Inputs, dtype: torch.dtype, backend: Backend
) -> str:
    """The plan for one call, which is REFERENCE or one of the op's own. It never tunes."""
    check_backend(backend)
    assert inputs[0] is not None
    device = inputs[0].device
    family = kernel_family(device)
    if backend == "reference" or (backend == "auto" and family not in op.kernels):
        return REFERENCE
    reason = obstacle(op, device) or op.limit(shape)
    if dtype not in native.DTYPE_CODES:
        reason = reason or f"it takes float32, bfloat16 or float16, got {dtype}"
    if reason is None:
        backward = is_training(inputs)
        if choices.is_recording():
            batch = [x if x is None else x.cpu() for x in inputs] if op.workload else None
            choices.record(Problem(op, shape, dtype, device, backward, batch))
            return REFERENCE
        key = (op.name, device, dtype, _known_sizes(shape), backward)
        if plan := choices.best(key, op.plans(family), backend == "fused"):
            return plan
        reason = _ALL_DROPPED
    if backend == "fused":
        raise BackendUnavailableError(f"the fused {op.name} kernel cannot run: {reason}")
    if family == "cuda" and not torch.compiler.is_compiling():
        _warn_once(f"hmstunet_kernels: {op.name} falls back to its slower reference: {reason}")
    return REFERENCE


def _known_sizes(shape: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None in a graph that is compiled for any size, which therefore takes the default plan."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        for value in shape:
            for size in value if isinstance(value, tuple) else (value,):
                if not has_static_value(size):
                    return None
    return tuple(shape)


def obstacle(op: Op[Any], device: torch.device) -> str | None:
    """Why none of an op's kernels can run on `device`, or None if they can."""
    family = kernel_family(device)
    if family not in op.kernels:
        return f"it has no {family} kernel"
    return _obstacle(op.kernels[family].language, device)


@torch.compiler.assume_constant_result
def _obstacle(language: Language, device: torch.device) -> str | None:
    return hardware_problem(device) or toolchain_problem(language, device)


@functools.cache
def hardware_problem(device: torch.device) -> str | None:
    """Why no install could run our kernels on this device, or None."""
    if device.type != "cuda":
        return None
    if torch.version.hip:
        return "AMD GPUs are not supported"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"it needs compute capability 8.0 or later, and this GPU has {major}.{minor}"
    return None


@functools.cache
def toolchain_problem(language: Language, device: torch.device) -> str | None:
    """Why this install cannot run kernels written in `language` on `device`, or None."""
    if language == "Triton":
        return None if importlib.util.find_spec("triton") else "Triton is not installed"
    try:
        extension = native.extension()
    except ImportError as error:
        return f"the extension does not load ({error}); on Linux, {native.REBUILD}"
    if language == "CUDA":
        with native.current_device(device):
            if problem := extension.cuda_problem(device.index):
                return f"{problem}; {native.REBUILD}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
