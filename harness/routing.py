"""Sends CPU tensors down the ops' GPU code paths, where a stand-in for the device takes them."""

import contextlib
from unittest import mock

import torch

from hmstunet_kernels import backend, native

# A product into fp32, which PyTorch has on a GPU only.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")


@contextlib.contextmanager
def cpu_as_gpu(extension=None, queue=(0, 0)):
    """`extension` replaces the compiled module, and `queue` is its (device, stream)."""
    with (
        mock.patch.object(backend, "kernel_family", lambda device: "cuda"),
        mock.patch.object(backend, "toolchain_problem", lambda language, device: None),
        mock.patch.object(native, "extension", lambda: extension),
        mock.patch.object(native, "queue", lambda _: {"device": queue[0], "stream": queue[1]}),
    ):
        yield
