"""How an op is declared: once, in its own folder.

Dispatch, `op_status`, `tune`, `doctor`, the preflight, the common tests, the sanitizers and the
sweep all read these declarations, and name no op themselves.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

REFERENCE = "reference"
"""The plan that every op has: plain PyTorch, and so cuDNN, cuBLAS or oneDNN."""

type Language = Literal["Triton", "CUDA", "C++"]
type Inputs = Sequence[Tensor | None]


class Kernels(NamedTuple):
    """An op's kernels for one kind of device."""

    language: Language
    plans: tuple[str, ...]
    """The ways to launch them. The first is the default: the safest, and perhaps REFERENCE."""


class Images(NamedTuple):
    """A batch of images, in pixels."""

    batch: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.height}x{self.width}"

    def at(self, stride: int) -> tuple[int, int, int]:
        """The size of their feature map."""
        return self.batch, -(-self.height // stride), -(-self.width // stride)


@dataclass(frozen=True, eq=False)
class Op[Shape: tuple[Any, ...]]:
    """`Shape` is a NamedTuple of the sizes and options that decide which plan is fastest."""

    name: str
    kernels: Mapping[str, Kernels]
    """By kind of device: "cpu" or "cuda"."""
    limit: Callable[[Shape], str | None]
    """How a shape exceeds what the kernels take, or None."""
    call: Callable[..., Any]
    """`call(shape, *inputs, backend=...)` is the public function, and so the reference too."""
    draw: Callable[[Shape, torch.dtype], Inputs]
    """Random inputs on the CPU, in the dtypes that a model under that autocast would pass."""
    small: tuple[Shape, ...]
    """Shapes that are quick to check, with borders and partial tiles."""
    in_model: Callable[[Images], list[Shape]]
    """The default model's shapes, from its finest map to its coarsest."""
    differentiable: bool = True
    workload: Callable[[Inputs], str] | None = None
    """For an op whose time depends on its inputs' values: it is raced on a real batch, and this
    says roughly how heavy that batch is."""

    def plans(self, family: str) -> tuple[str, ...]:
        """Every candidate on a kind of device, the default first."""
        own = self.kernels[family].plans if family in self.kernels else ()
        return own if REFERENCE in own else (*own, REFERENCE)


@dataclass(frozen=True, eq=False)
class Problem:
    """One kind of call, for which a plan is chosen."""

    op: Op[Any]
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    backward: bool = True
    inputs: Inputs | None = None
    """A real batch, for an op that has a `workload`."""

    def __str__(self) -> str:
        sizes = repr(self.shape).partition("(")[2].removesuffix(")")
        passes = "forward + backward" if self.backward and self.op.differentiable else "forward"
        return f"{self.op.name}({sizes}), {dtype_name(self.dtype)}, {passes}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
