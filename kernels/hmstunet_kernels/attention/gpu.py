"""Launches the Triton attention kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..triton_launch import Constants, launch, power_of_two
from .declaration import TILINGS
from .kernels import attention_forward_kernel, attention_keys_kernel, attention_queries_kernel
from .problem import Rows, Window


@functools.cache
def _constants(
    heads: int,
    d: int,
    dtype: torch.dtype,
    kernel_size: int,
    dilations: tuple[int, ...],
    masked: bool,
    pitches: tuple[int, ...],
    rows: int,
    warps: int,
) -> Constants:
    """All that the kernels are compiled for. The batch and the map's size are not in it."""
    block_d = power_of_two(d)
    head_bytes = block_d * dtype.itemsize
    threads_per_head = max(head_bytes // 16, 1)
    # Enough heads to fill a 128-byte line of each pixel, and no more: the rest of the program
    # goes along the row, where neighbours share taps through L1.
    heads_per_dilation = heads // len(dilations)
    heads_per_block = min(heads_per_dilation & -heads_per_dilation, max(8 // threads_per_head, 1))
    pitch_names = ("Q_PITCH", "K_PITCH", "V_PITCH", "OUT_PITCH", "GRAD_PITCH")
    return Constants(
        HEADS=heads,
        D=d,
        K=kernel_size,
        TAPS=kernel_size**2,
        CENTRE=kernel_size**2 // 2,
        DILATIONS=dilations,
        GROUPS=len(dilations),
        MASKED=masked,
        PAIRED=dtype == torch.bfloat16 and d % 8 == 0,
        BLOCK_D=block_d,
        THREADS_PER_HEAD=threads_per_head,
        HEADS_PER_BLOCK=heads_per_block,
        COLUMNS=32 * warps // (threads_per_head * heads_per_block),
        ROWS=rows,
        WARPS=warps,
        **dict(zip(pitch_names, pitches, strict=False)),
    )


def _launcher(like: Tensor, window: Window, pitches: tuple[int, ...], forward: bool) -> Any:
    """A function that launches a kernel over `like`, given its leading arguments."""
    batch, height, width, heads, d = like.shape
    size, dilations = window.kernel_size, tuple(window.dilations)
    tiling = TILINGS[window.plan]
    rows = 1 if size != 3 else tiling.forward_rows if forward else tiling.backward_rows
    warps = tiling.warps
    constants = _constants(
        heads, d, like.dtype, size, dilations, window.masked, pitches, rows, warps
    )
    # A dilation r cuts the rows into bands of r * ROWS, and each band into r strips of columns.
    strips = 0
    for dilation in dilations:
        bands, rest = divmod(height, dilation * rows)
        strips = max(strips, bands * dilation + min(rest, dilation))
    blocks = -(-strips * width // constants.values["COLUMNS"])
    programs = batch * blocks * heads // constants.values["HEADS_PER_BLOCK"]

    def run(kernel: Any, *arguments: Any) -> None:
        sizes = (height, width, blocks)
        launch(kernel, like.device, programs, constants, *arguments, *sizes)

    return run


def forward(q: Rows, k: Rows, v: Rows, out: Tensor, window: Window) -> None:
    pitches = (q.pitch, k.pitch, v.pitch, out.shape[3] * out.shape[4])
    run = _launcher(out, window, pitches, forward=True)
    run(attention_forward_kernel, q.tensor, k.tensor, v.tensor, out, window.scale)


def backward(
    q: Rows,
    k: Rows,
    v: Rows,
    grad_out: Rows,
    grad_q: Rows | None,
    grad_k: Rows | None,
    grad_v: Rows | None,
    window: Window,
) -> None:
    grad_pitch = next(x.pitch for x in (grad_q, grad_k, grad_v) if x)
    pitches = (q.pitch, k.pitch, v.pitch, grad_out.pitch, grad_pitch)
    dy = grad_out.tensor
    dq, dk, dv = (x.tensor if x else None for x in (grad_q, grad_k, grad_v))
    run = _launcher(dy, window, pitches, forward=False)
    saved = None
    if grad_k or grad_v:
        saved = dy.new_empty(dy.numel() // dy.shape[4] * window.kernel_size**2 * 2)
    run(attention_queries_kernel, q.tensor, k.tensor, v.tensor, dy, dq, saved, window.scale)
    if saved is not None:
        run(attention_keys_kernel, q.tensor, dy, saved, dk, dv)
