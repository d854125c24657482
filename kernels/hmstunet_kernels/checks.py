"""Argument checks and autocast rules that the ops share."""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INT32_MAX = 2**31 - 1


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    device: torch.device | None = None,
    dtypes: Sequence[torch.dtype] = _FLOATS,
) -> None:
    """Check type, dtype, device and shape. A string in `shape` names an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {tensor.device}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for wanted, size in zip(shape, sizes, strict=False):
        if type(wanted) is not str and wanted != size:
            fits = False
    if not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not 1 <= value <= INT32_MAX:
        raise ValueError(f"{name} must be from 1 to 2**31 - 1, got {value}")


def check_window(name: str, size: int) -> None:
    check_count(name, size)
    if size % 2 == 0:
        raise ValueError(f"{name} must be odd, so that the window has a centre, got {size}")


def check_real(name: str, value: float, *, above: float = -math.inf) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not above < value < math.inf:
        raise ValueError(f"{name} must be finite and above {above}, got {value}")


def map_limit(height: int, width: int) -> str | None:
    """Kernels count one image's pixels in 32 bits, with room for their windows."""
    if height * width > 2**27:
        return "it takes maps of up to 2**27 pixels"
    return None


def _autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take `tensor`: autocast's, if that is on."""
    if tensor.dtype != torch.float64 and _autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast_off(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if _autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def is_training(inputs: Sequence[Tensor | None]) -> bool:
    """Whether a call on these inputs can be followed by a backward."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or as it is if it is wider."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_fp32(tensor: Tensor) -> Tensor:
    """A parameter as the kernels read it: dense and in float32, which it usually is already."""
    return dense(tensor.float())


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and on a 16-byte boundary; copied only if it isn't already."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
