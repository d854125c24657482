"""The one way in which a Triton kernel is launched."""

from typing import Any

import torch
import triton.language as tl

from .native import current_device

PROGRAMS = 528  # Four for each multiprocessor of an H100.


class Constants:
    """What a kernel is compiled for, as one `tl.constexpr` argument with attributes.

    It hashes by identity, which keeps a launch cheap, so build it in a cached function. Triton
    keys its compiled kernels on the `repr`.
    """

    def __init__(self, **values: Any) -> None:
        self.values = values
        self.options = {"num_warps": values["WARPS"], "num_stages": values.get("STAGES", 1)}
        self.options |= {"enable_fp_fusion": True, "maxnreg": values.get("REGISTERS")}
        vars(self).update({name: tl.constexpr(value) for name, value in values.items()})

    def __repr__(self) -> str:
        return f"Constants({self.values})"


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def parts_for(pixels: int, rows: int = 32, most: int = PROGRAMS) -> int:
    """How many programs share a sum over pixels. It does not depend on the card, so nor do bits."""
    return max(min(-(-pixels // rows), most), 1)


def launch(
    kernel: Any, device: torch.device, programs: int, constants: Constants, *arguments: Any
) -> None:
    """Launch on the tensors' device, which need not be the current one, and its current stream.

    `constants` is the kernel's last argument, and gives WARPS, and perhaps STAGES and REGISTERS.
    Grids have one axis, because the other two stop at 65,535 programs. Later Tritons fuse a
    multiply with an add only when asked, and attention needs a quarter more instructions without.
    """
    with current_device(device):
        kernel[(programs,)](*arguments, constants, **constants.options)
