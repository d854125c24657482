"""An op whose plans are as their names say: right, slow, wrong, or worse."""

import ctypes
import functools
import time
from typing import NamedTuple

import torch

from hmstunet_kernels.backend import choose
from hmstunet_kernels.declaration import Kernels, Op

SECONDS = {"fast": 0.002, "slow": 0.06, "hangs": 600}
ran = []


class Shape(NamedTuple):
    length: int


def double(plans, shape, x, backend="auto"):
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype
    plan = choose(declare(*plans), Shape(len(x)), [x], dtype, backend)
    ran.append(plan)
    time.sleep(SECONDS.get(plan, 0.02))
    if plan == "crashes":
        ctypes.string_at(0)
    if plan == "raises":
        raise RuntimeError("an illegal memory access was encountered")
    if plan == "too_large":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if plan == "wrong_gradient":
        return 2 * x.detach() + 3 * (x - x.detach())
    return 0 * x if plan == "zeros_in_bf16" and x.dtype == torch.bfloat16 else 2 * x


def _no_limit(shape):
    return None


def _draw(shape, dtype):
    return [torch.randn(shape.length).to(dtype)]


def _in_model(images):
    return [Shape(64)]


def declare(*plans):
    call = functools.partial(double, plans)
    return Op("toy", {"cpu": Kernels("C++", plans)}, _no_limit, call, _draw, (Shape(8),), _in_model)


def plan_taken(op, length=8, backend="auto"):
    op.call(None, torch.ones(length, requires_grad=True), backend=backend).sum().backward()
    return ran[-1]
