"""LayerNorm on the CPU: the passes of csrc/depthwise/, with no convolution."""

import torch
from torch import Tensor

from ..depthwise import cpu as depthwise


def forward(
    z: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    *,
    out: Tensor,
    normalised: Tensor | None,
    rstd: Tensor | None,
) -> None:
    z = depthwise.readable(z)
    targets = [
        x if x is None or x.dtype == z.dtype else torch.empty_like(z) for x in (out, normalised)
    ]
    parameters = (None, None, gain, shift)
    depthwise.convolve_and_normalise(
        z, parameters, eps, out=targets[0], normalised=targets[1], rstd=rstd
    )
    for result, target in zip((out, normalised), targets, strict=True):
        if result is not None and target is not None and target is not result:
            result.copy_(target)


def backward(
    grad_out: Tensor, normalised: Tensor, rstd: Tensor, gain: Tensor, *, grad_z: Tensor
) -> Tensor:
    target = depthwise.readable(grad_z)
    grad_out, normalised = (x.to(target.dtype).contiguous() for x in (grad_out, normalised))
    sums = depthwise.norm_backward(grad_out, normalised, rstd, gain, grad_z=target)
    if target is not grad_z:
        grad_z.copy_(target)
    return sums
