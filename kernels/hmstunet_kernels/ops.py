"""Every op's declaration, and what each does on a device."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from . import backend as backends
from . import choices
from .attention.declaration import ATTENTION
from .backend import Backend
from .convnext_block.declaration import CONVNEXT_BLOCK
from .declaration import REFERENCE, Op
from .depthwise.declaration import DEPTHWISE
from .dynamic_conv.declaration import DYNAMIC_CONV
from .gates.declaration import GATES
from .layer_norm.declaration import LAYER_NORM
from .pointwise.declaration import POINTWISE
from .relu_norm.declaration import RELU_NORM
from .sinkhorn.declaration import SINKHORN

_DECLARED: tuple[Op[Any], ...] = (
    ATTENTION,
    DYNAMIC_CONV,
    SINKHORN,
    DEPTHWISE,
    CONVNEXT_BLOCK,
    LAYER_NORM,
    POINTWISE,
    GATES,
    RELU_NORM,
)
OPS = {op.name: op for op in _DECLARED}


@dataclass(frozen=True)
class OpStatus:
    """What `backend="auto"` does with one op on one device, at a shape that was not tuned."""

    op: str
    backend: Literal["fused", "reference"]
    reason: str
    has_kernel: bool
    """Whether the op has a kernel for this hardware."""
    can_fuse: bool
    """Whether this install can run that kernel."""
    plan: str = REFERENCE


def backend_for(op: str, backend: Backend, device: torch.device) -> Backend:
    """The backend that a module passes to `op`: its "fused" demands only kernels that exist."""
    backends.check_backend(backend)
    return backend if backends.kernel_family(device) in OPS[op].kernels else "reference"


def op_status(device: torch.device | str) -> list[OpStatus]:
    """Each op's backend on `device`, with the reason."""
    device = torch.empty(0, device=device).device  # Gives a bare "cuda" its index.
    return [_status(op, device) for op in OPS.values()]


def _status(op: Op[Any], device: torch.device) -> OpStatus:
    family = backends.kernel_family(device)
    if reason := backends.obstacle(op, device):
        has_kernel = family in op.kernels and not backends.hardware_problem(device)
        return OpStatus(op.name, "reference", reason, has_kernel, can_fuse=False)
    plan = choices.best((op.name, device, torch.float32, None, True), op.plans(family), False)
    if plan is None or plan == REFERENCE:
        reason = "its kernel runs where `tune` finds it right and faster"
        return OpStatus(op.name, "reference", reason, has_kernel=True, can_fuse=True)
    reason = f"{op.kernels[family].language} kernel"
    return OpStatus(op.name, "fused", reason, has_kernel=True, can_fuse=True, plan=plan)
