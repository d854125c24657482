"""What the block's launchers are given and give back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .reference import Weights


class Settings(NamedTuple):
    eps: float
    dtype: torch.dtype
    """In which the branch computes."""
    approximate: str
    """GELU's form, as `F.gelu` takes it."""
    plan: str
    save: bool
    """Whether the forward keeps its activations for a backward."""
    hand_on: bool
    """Whether the forward also writes its output in `dtype`, for the next block."""


class Block(NamedTuple):
    """One call's inputs."""

    x: Tensor
    """The residual stream. Where there is a copy, the backward knows only its shape and dtype."""
    low: Tensor
    """x as the convolution reads it. It may be x itself."""
    sample_scale: Tensor | None
    weights: Weights
    settings: Settings


class Outputs(NamedTuple):
    out: Tensor
    low: Tensor | None
    saved: list[Tensor]


class Gradients(NamedTuple):
    total: Tensor | None
    """The sum of the two outputs' gradients, if there were two. It is the residual's gradient."""
    low: Tensor | None
    """What comes back through the convolution, plus the residual's gradient if `low` was x."""
    weights: list[Tensor | None]


def out_dtype(x: Tensor, weights: Weights, dtype: torch.dtype) -> torch.dtype:
    """As in timm under autocast, an fp32 layer scale makes the residual stream fp32."""
    branch = dtype if weights.scale is None else torch.promote_types(dtype, weights.scale.dtype)
    return torch.promote_types(x.dtype, branch)
