"""Dilated window attention: registered ops, autograd Functions and the public functions."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import (
    autocast_off,
    check_count,
    check_real,
    check_tensor,
    check_window,
    compute_dtype,
    widened,
)
from ..choices import run_reference
from ..declaration import REFERENCE
from ..registry import new_gradients, register, spread
from .declaration import ATTENTION, Shape
from .problem import Rows, Window, as_rows
from .reference import attention_reference

Border = Literal["zeros", "mask"]


def _split(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """q, k and v, from `[q, k, v]` or `[qkv]`."""
    return inputs[0].unbind(3) if len(inputs) == 1 else inputs


def _new_output(inputs: Sequence[Tensor], *_: object) -> Tensor:
    shape = inputs[0].shape
    return inputs[0].new_empty((*shape[:3], *shape[-2:]))


@register("attention_forward", fake=_new_output)
def attention_forward(
    inputs: Sequence[Tensor],
    kernel_size: int,
    dilations: Sequence[int],
    scale: float,
    masked: bool,
    plan: str,
) -> Tensor:
    out = _new_output(inputs)
    if out.numel():
        window = Window(kernel_size, dilations, scale, masked, plan)
        backends.launcher(__package__, out.device).forward(
            *map(as_rows, _split(inputs)), out, window
        )
    return out


@register("attention_backward", fake=new_gradients)
def attention_backward(
    grad_out: Tensor,
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    kernel_size: int,
    dilations: Sequence[int],
    scale: float,
    masked: bool,
    plan: str,
) -> list[Tensor]:
    grads = new_gradients(grad_out, inputs, needs)
    if grad_out.numel():
        channels = grad_out.shape[3] * grad_out.shape[4]
        packed = len(inputs) == 1
        parts = _split(grads) if packed else spread(grads, needs)
        pitch = 3 * channels if packed else channels
        targets = [None if part is None else Rows(part, pitch) for part in parts]
        window = Window(kernel_size, dilations, scale, masked, plan)
        sources = map(as_rows, (*_split(inputs), grad_out))
        backends.launcher(__package__, grad_out.device).backward(*sources, *targets, window)
    return grads


class DilatedAttentionFunction(torch.autograd.Function):
    """Saves its inputs alone: the backward recomputes the softmax."""

    @staticmethod
    def forward(ctx: Any, window: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.window = window
        return attention_forward(inputs, *window)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        grads = attention_backward(grad_out, ctx.saved_tensors, needs, *ctx.window)
        return None, *spread(grads, needs)


def dilated_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kernel_size: int = 3,
    dilations: Sequence[int] = (1, 2, 3),
    scale: float | None = None,
    border: Border = "zeros",
    backend: Backend = "auto",
) -> Tensor:
    """Sliding-window attention with a dilation per group of heads (eq. 2).

    Each pixel p attends to the taps `p + r * (a, b)` of a square window. The fused kernels give
    first derivatives in reverse mode; any other derivative raises.

    Args:
        q, k, v: [B, H, W, heads, d], with any strides.
        kernel_size: The window's side, odd.
        dilations: One r for each equal, contiguous group of heads.
        scale: Multiplies the logits; `d ** -0.5` by default.
        border: With "zeros", a tap outside the map has key 0 and value 0, and stays in the
            softmax's denominator. With "mask" it is left out.
        backend: "auto", "fused" or "reference".

    Returns:
        [B, H, W, heads, d], in the dtype of the inputs or of autocast.
    """
    check_tensor("q", q, ("B", "H", "W", "heads", "d"))
    for name, x in (("k", k), ("v", v)):
        check_tensor(name, x, q.shape, q.device)
        if x.dtype != q.dtype and compute_dtype(x) != compute_dtype(q):
            raise TypeError(f"{name} must be {q.dtype} like q, got {x.dtype}")
    return _attend((q, k, v), kernel_size, dilations, scale, border, backend)


def dilated_attention_packed(
    qkv: Tensor,
    *,
    kernel_size: int = 3,
    dilations: Sequence[int] = (1, 2, 3),
    scale: float | None = None,
    border: Border = "zeros",
    backend: Backend = "auto",
) -> Tensor:
    """`dilated_attention` on `qkv` [B, H, W, 3, heads, d], whose gradient is one buffer."""
    check_tensor("qkv", qkv, ("B", "H", "W", 3, "heads", "d"))
    return _attend((qkv,), kernel_size, dilations, scale, border, backend)


def check_options(heads: int, kernel_size: int, dilations: Sequence[int], border: Border) -> None:
    check_window("kernel_size", kernel_size)
    if not isinstance(dilations, tuple | list):
        raise TypeError(f"dilations must be a tuple of ints, such as (1, 2, 3), got {dilations!r}")
    for dilation in dilations:
        check_count("each of dilations", dilation)
    if not dilations or heads % len(dilations):
        raise ValueError(f"{heads} heads cannot be split over {len(dilations)} dilations")
    if border not in ("zeros", "mask"):
        raise ValueError(f"border must be 'zeros' or 'mask', got {border!r}")


def _attend(
    inputs: Sequence[Tensor],
    kernel_size: int,
    dilations: Sequence[int],
    scale: float | None,
    border: Border,
    backend: Backend,
) -> Tensor:
    heads, d = inputs[0].shape[-2:]
    check_options(heads, kernel_size, dilations, border)
    if heads == 0 or d == 0:
        name = "qkv" if len(inputs) == 1 else "q"
        raise ValueError(f"{name} needs at least one head and channel, got {heads} of size {d}")
    if scale is None:
        scale = d**-0.5
    else:
        check_real("scale", scale)
    masked, dtype = border == "mask", compute_dtype(inputs[0])
    window = (kernel_size, tuple(dilations), scale, masked)
    batch, height, width = inputs[0].shape[:3]
    shape = Shape(batch, height, width, heads, d, kernel_size, window[1], masked, len(inputs) == 1)
    inputs = [x if x.dtype == dtype else x.to(dtype) for x in inputs]
    plan = backends.choose(ATTENTION, shape, inputs, dtype, backend)
    if plan != REFERENCE:
        return DilatedAttentionFunction.apply((*window, plan), *inputs)

    def reference(*inputs: Tensor) -> Tensor:
        with autocast_off(inputs[0].device):  # Like the kernels, in fp32: logits overflow fp16.
            q, k, v = _split([widened(x) for x in inputs])
            return attention_reference(q, k, v, *window).to(dtype)

    return run_reference(reference, *inputs)
