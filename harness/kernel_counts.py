"""Counts the kernels that code would launch on a GPU, and the bytes that they would move.

A kernel is taken to read each of its inputs and write each of its outputs once. Ours are counted as
their launchers launch them. For PyTorch's, `library_kernels` says what each operator does on CUDA.
"""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from hmstunet_kernels import native

from . import emulator
from .dry_run import DryRun
from .routing import cpu_as_gpu

aten = torch.ops.aten
# ATen's multi-tensor kernels take up to this many tensors, by the number of lists, and elements.
_TENSORS_A_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
_ELEMENTS_A_LAUNCH = 320 * 65536


class Kernel(NamedTuple):
    name: str
    bytes: int
    launches: int = 1


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def bytes_of(*trees):
    """A broadcast axis counts once."""
    return sum(
        x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors_in(trees)
    )


def library_kernels(name, args, result, *, with_bias=True):
    if name == "convolution":
        yield Kernel(name, bytes_of(args[:2], result))
        if args[2] is not None and with_bias:  # ATen adds it in a second pass.
            yield Kernel("convolution's bias", 2 * bytes_of(result))
    elif name == "convolution_backward":
        for_input, for_weight, for_bias = args[10]
        yield Kernel(
            name, (for_input + for_weight) * bytes_of(args[:3]), for_input + 2 * for_weight
        )
        yield Kernel("sum", for_bias * bytes_of(args[0]), int(for_bias))
    elif name == "native_layer_norm_backward":  # The input's gradient, then the parameters'.
        yield Kernel(name, 2 * bytes_of(args) + bytes_of(result[0]), 2)
    elif name == "native_batch_norm":  # The statistics, their update, and the transform.
        yield Kernel(name, 3 * bytes_of(args[0]), 3)
    elif name == "native_batch_norm_backward":
        yield Kernel(name, 2 * bytes_of(args[:2]) + bytes_of(result[0]), 2)
    elif name in ("slice_backward", "select_backward", "constant_pad_nd"):  # A fill, then a copy.
        yield Kernel(name, bytes_of(result) + 2 * bytes_of(args[0]), 2)
    elif name.endswith("_like") or name in ("new_zeros", "zero_", "fill_"):
        yield Kernel(name, bytes_of(result))
    elif name == "copy_":
        yield Kernel(name, bytes_of(args))
    elif name.startswith(("_foreach", "_fused")):
        lists = [x for x in args if isinstance(x, list) and x and x[0].dim()] or [args[0]]
        elements = sum(x.numel() for x in lists[0])
        launches = max(len(lists[0]) / _TENSORS_A_LAUNCH[len(lists)], elements / _ELEMENTS_A_LAUNCH)
        # AdamW writes all that it reads but the gradients.
        written = bytes_of(lists) - bytes_of(lists[1:2]) if name.endswith("_") else 0
        yield Kernel(name, bytes_of(lists) + written, math.ceil(launches))
    else:
        yield Kernel(name, bytes_of(args, result))


class Count:
    """What was launched inside `counting`, and what of its memory is still held."""

    def __init__(self):
        self.kernels, self.storages = [], {}

    def live_bytes(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())

    def observe(self, operator, args, _kwargs, result):
        self.kernels += library_kernels(operator.overloadpacket.__name__, args, result)

    def allocated(self, result):
        for x in tensors_in(result):
            self.storages[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()


@contextlib.contextmanager
def counting():
    """CPU tensors take the GPU's code paths here, and nothing is computed."""
    count, real_launch = Count(), native.launch

    def triton_launcher(kernel, _grid):
        def launch(*arguments, **_):
            # The kernel that unfolds the gradients rewrites the two large ones in place.
            matrices = [x for x in tensors_in(arguments) if x.dim() == 2 and x._base is None]
            again = bytes_of(matrices[-2:]) if kernel.fn.__name__ == "unfold_kernel" else 0
            count.kernels.append(Kernel(kernel.fn.__name__, bytes_of(arguments) + again))

        return launch

    def cuda_launcher(entry, device, **fields):
        real_launch(entry, device, **fields)
        count.kernels.append(Kernel(entry, bytes_of(fields), emulator.launches(only_counting=True)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(cpu_as_gpu(emulator.extension()))
        emulator.launches(only_counting=True)
        stack.callback(emulator.launches, only_counting=False)
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", triton_launcher))
        stack.enter_context(mock.patch.object(native, "launch", cuda_launcher))
        stack.enter_context(cudas_autocast())
        stack.enter_context(DryRun(count.observe, count.allocated))
        yield count


@contextlib.contextmanager
def cudas_autocast():
    """Adds to the CPU's autocast the operators of this model that only CUDA's runs in fp32."""
    autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

    def in_fp32(operator):
        def run(*args):
            with torch._C._ExcludeDispatchKeyGuard(autocast):
                return operator(*(x.float() if isinstance(x, torch.Tensor) else x for x in args))

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator in (aten.layer_norm.default, aten.softmax.int, aten.upsample_bilinear2d.vec):
            library.impl(operator, in_fp32(operator), "AutocastCPU")
        yield
