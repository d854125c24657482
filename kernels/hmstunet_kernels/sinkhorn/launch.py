"""Launches the Sinkhorn kernels of csrc/sinkhorn/."""

from typing import Any

import torch
from torch import Tensor

from .. import backend as backends
from .. import native
from .declaration import ONE_BLOCK, Shape


def solve(
    shape: Shape,
    plan: str,
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    beta: Tensor,
    cost: Tensor,
) -> None:
    problem: dict[str, Any] = shape._asdict() | {
        "capacity": points.shape[0],
        "density": density.contiguous(),
        "points": points.contiguous(),
        "offsets": offsets.contiguous(),
        "beta": beta,
        "cost": cost,
    }
    if backends.kernel_family(density.device) == "cpu":
        native.call("sinkhorn_cpu", **problem, threads=torch.get_num_threads())
        return

    # Sorting the points by their window's first cell turns K^T u into a gather, and a stable
    # sort fixes the order of every sum.
    keys = points.new_empty(points.shape[0], dtype=torch.int32)
    native.launch("sinkhorn_keys", density.device, **problem, keys=keys)
    sorted_keys, order = keys.sort(stable=True)
    native.launch(
        "sinkhorn_solve",
        density.device,
        **problem,
        sorted_keys=sorted_keys,
        order=order,
        workspace=density.new_empty(native.call("sinkhorn_workspace", **problem)),
        one_block=plan == ONE_BLOCK,
    )
