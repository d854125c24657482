"""Launches the Sinkhorn kernels of csrc/sinkhorn_cpu.cpp and csrc/sinkhorn.cu."""

import torch
from torch import Tensor

from .. import backend as backends
from .. import native


def fits_one_block(cells: int, points_per_image: float) -> bool:
    """Whether one block runs all iterations of an image, or each half-step is its own launch.

    One block saves 200 launches and uses one multiprocessor. Not yet measured on a GPU.
    """
    return cells <= 80 * 80 and points_per_image <= 1024


def solve(
    density: Tensor,
    points: Tensor,
    offsets: Tensor,
    beta: Tensor,
    cost: Tensor,
    stride: int,
    reg: float,
    iterations: int,
) -> None:
    extension = native.extension()
    tensors = [density.contiguous(), points.contiguous(), offsets.contiguous(), beta, cost]
    batch, height, width = density.shape
    capacity = points.shape[0]
    problem = extension.SinkhornProblem(
        batch, height, width, capacity, stride, reg, iterations, *map(native.address, tensors)
    )
    if backends.kernel_family(density.device) == "cpu":
        extension.sinkhorn_cpu(problem, torch.get_num_threads())
        return

    # Sorting the points by their window's first cell turns K^T u into a gather, and a stable
    # sort fixes the order of every sum.
    queue = native.queue(density.device)
    keys = points.new_empty(capacity, dtype=torch.int32)
    extension.sinkhorn_keys(problem, keys.data_ptr(), queue)
    sorted_keys, order = keys.sort(stable=True)
    workspace = density.new_empty(extension.sinkhorn_workspace(problem))
    one_block = fits_one_block(height * width, capacity / batch)
    extension.sinkhorn_solve(
        problem, *map(native.address, (sorted_keys, order, workspace)), one_block, queue
    )
