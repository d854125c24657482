"""The one way in which a Triton kernel is launched."""

from typing import Any

import torch
import triton.language as tl

from .native import current_device


class Constants:
    """What a kernel is compiled for, as one `tl.constexpr` argument with attributes.

    It hashes by identity, which keeps a launch cheap, so build it in a cached function. Triton
    keys its compiled kernels on the `repr`.
    """

    def __init__(self, **values: Any) -> None:
        self.values = values
        vars(self).update({name: tl.constexpr(value) for name, value in values.items()})

    def __repr__(self) -> str:
        return f"Constants({self.values})"


def launch(kernel: Any, device: torch.device, programs: int, warps: int, *arguments: Any) -> None:
    """Launch on the tensors' device, which need not be the current one, and its current stream.

    Grids have one axis, because the other two stop at 65,535 programs. Later Tritons fuse a
    multiply with an add only when asked, and attention needs a quarter more instructions without.
    """
    with current_device(device):
        kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=True)
