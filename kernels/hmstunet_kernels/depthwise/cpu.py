"""Launches the C++ kernels of csrc/depthwise/. The ConvNeXt block uses the same passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..checks import as_fp32


def forward(x: Tensor, parameters: Sequence[Tensor], out: Tensor, eps: float) -> None:
    x = readable(x)
    target = out if out.dtype == x.dtype else torch.empty_like(x)
    convolve_and_normalise(x, parameters, eps, out=target)
    if target is not out:
        out.copy_(target)


def backward(
    grad_out: Tensor, x: Tensor, parameters: Sequence[Tensor], needs: Sequence[bool], eps: float
) -> list[Tensor | None]:
    """The gradients of x and the parameters, in any dtype. Those not needed may be None."""
    x = readable(x)
    normalised, rstd = torch.empty_like(x), x.new_empty(x.shape[:3], dtype=torch.float32)
    convolve_and_normalise(x, parameters, eps, normalised=normalised, rstd=rstd)
    # Each pixel is read before it is written, so grad_z can take the place of `normalised`.
    sums = norm_backward(readable(grad_out), normalised, rstd, parameters[2], grad_z=normalised)
    return [*convolution_backward(normalised, x, parameters[0], needs), *sums]


def convolve_and_normalise(
    x: Tensor,
    parameters: Sequence[Tensor | None],
    eps: float,
    *,
    out: Tensor | None = None,
    normalised: Tensor | None = None,
    rstd: Tensor | None = None,
) -> None:
    """Fills the outputs that are given. With no weight and bias, it is LayerNorm alone."""
    weight, bias, gain, shift = (x if x is None else as_fp32(x) for x in parameters)
    maps = {"x": x, "out": out, "normalised": normalised, "rstd": rstd}
    problem = _problem(x, weight, eps)
    native.call(
        "depthwise_forward", **problem, **maps, weight=weight, bias=bias, gain=gain, shift=shift
    )


def norm_backward(
    grad_out: Tensor, normalised: Tensor, rstd: Tensor, gain: Tensor, *, grad_z: Tensor
) -> Tensor:
    """Fills `grad_z`, and returns [3, C]: its sum, and the gradients of the gain and the shift."""
    sums = rstd.new_empty((3, gain.shape[0]))
    maps = {"grad_out": grad_out, "normalised": normalised, "rstd": rstd, "grad_z": grad_z}
    native.call(
        "depthwise_norm_backward", **_problem(grad_z), **maps, gain=as_fp32(gain), grad_norm=sums
    )
    return sums


def convolution_backward(
    grad_z: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool], residual: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x, with `residual` added, and of the weight."""
    grad_x = torch.empty_like(x) if needs[0] else None
    grad_weight = x.new_empty(weight.shape, dtype=torch.float32) if needs[1] else None
    if needs[0] or needs[1]:
        maps = {"x": x, "grad_z": grad_z, "residual": residual, "grad_x": grad_x}
        weights = {"weight": as_fp32(weight), "grad_weight": grad_weight}
        native.call("depthwise_convolution_backward", **_problem(x, weight), **maps, **weights)
    return grad_x, grad_weight


def readable(x: Tensor) -> Tensor:
    """The C++ reads and writes fp32 and bf16. Not every CPU converts fp16, so torch does that."""
    return (x.float() if x.dtype == torch.float16 else x).contiguous()


def _problem(x: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> dict[str, Any]:
    sizes = dict(zip(("batch", "height", "width", "channels"), x.shape, strict=True))
    settings = {"eps": eps, "dtype": x.dtype, "threads": torch.get_num_threads()}
    return sizes | settings | {"kernel_size": 0 if weight is None else weight.shape[3]}
