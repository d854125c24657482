"""Makes Triton's interpreter as strict as a GPU, and stricter where that finds faults.

Stock, it does bf16 arithmetic on the raw bits, reads any address, gives zeros for masked lanes
and, in Triton 3.6, cannot loop under numpy 2.4. Here a launch raises if it reads or writes outside
its tensors or if two programs store to one address, and a masked lane with no `other` is NaN.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


class KernelFault(Exception):
    pass


class _Memory:
    """What the running launch may touch, and who has stored where."""

    def __init__(self):
        self.start([])

    def start(self, arguments):
        self.spans = [_span(x) for x in arguments if isinstance(x, torch.Tensor) and x.numel()]
        self.stores = []

    def check(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            size = pointers.get_element_ty().primitive_bitwidth // 8
            low, high = int(addresses.min()), int(addresses.max()) + size
            if not any(start <= low and high <= end for start, end in self.spans):
                raise KernelFault(f"out-of-bounds {kind}")
            if (addresses % size).any():
                raise KernelFault(f"misaligned {kind}")
        return addresses

    def finish(self):
        if not self.stores:
            return
        addresses = np.concatenate([addresses for addresses, _ in self.stores])
        programs = np.concatenate([np.full(a.size, program) for a, program in self.stores])
        order = np.argsort(addresses)
        if ((np.diff(addresses[order]) == 0) & (np.diff(programs[order]) != 0)).any():
            raise KernelFault("two programs store to one address")


def _span(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _is_bf16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widen(handle):
    if not _is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(array):
    bits = torch.from_numpy(np.array(array, np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def _wrap(owner, name):
    """Replace `owner.name` with a function that gets the original as its first argument."""

    def decorate(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return decorate


def install():
    memory = _Memory()

    @_wrap(interpreter, "_patch_lang_tensor")
    def _(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @_wrap(interpreter.interpreter_semantic, "to_tensor")
    def _(original, x, check_type=True):  # Triton 3.6 forgets `check_type` inside a constexpr.
        return original(x.value if isinstance(x, tl.constexpr) else x, check_type)

    # Stock, every call of a helper patches the language again, which is most of the run time.
    patched_modules = set()

    @_wrap(interpreter, "_patch_lang")
    def _(original, function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return original(function)

    @_wrap(GridExecutor, "__call__")
    def _(original, self, *arguments, **options):
        patched_modules.clear()
        memory.start(arguments)
        with np.errstate(all="ignore"):  # Masked lanes may hold anything.
            original(self, *arguments, **options)
        memory.finish()

    # The tensors are on the host already. Copying them back would touch every page of a huge one,
    # and would count as changing the inputs in place.
    GridExecutor._init_args_hst = lambda self, arguments, options: (arguments, options)
    GridExecutor._restore_args_dev = lambda *_: None

    @_wrap(InterpreterBuilder, "cast_impl")
    def _(original, self, x, dtype):
        if dtype.scalar == tl.bfloat16:
            return _round_to_bf16(_widen(x).data)
        return original(self, _widen(x), dtype)

    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, self, a, b, total, precision, *rest):  # Stock, it multiplies bf16's raw bits.
        if a.dtype.scalar == tl.float32 and "IEEE" not in str(precision).upper():
            raise KernelFault("a GPU would round this fp32 product to TF32")
        wide = [TensorHandle(_widen(x).data.astype(np.float32), tl.float32) for x in (a, b)]
        return original(self, *wide, total, precision, *rest)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, self, a, b, operation):
        if _is_bf16(a):
            raise KernelFault("arithmetic in bf16: upcast right after loading")
        result = original(self, a, b, operation)
        # Stock, a comparison keeps its operands' dtype, and takes it on again when it is broadcast.
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, self, pointers, mask, other, *rest):
        memory.check("load", pointers, mask)
        dtype = pointers.get_element_ty()
        if other is None:
            ones = np.full((*pointers.data.shape, dtype.primitive_bitwidth // 8), 0xFF, np.uint8)
            other = TensorHandle(ones.view(interpreter._get_np_dtype(dtype))[..., 0], dtype)
        return original(self, pointers, mask, other, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, self, pointers, value, mask, *rest):
        memory.stores.append((memory.check("store", pointers, mask), self.grid_idx[0]))
        return original(self, pointers, value, mask, *rest)


@contextlib.contextmanager
def only_last_programs(count):
    """Run just the end of each grid, which is all that a test of a huge tensor can afford."""
    builder, call = interpreter.interpreter_builder, GridExecutor.__call__

    def call_end(self, *arguments, **options):
        (programs,) = self.grid
        self.grid = (min(count, programs),)
        skipped = programs - self.grid[0]

        def set_index(x, y, z):
            builder.grid_idx = (x + skipped, y, z)

        with mock.patch.object(builder, "set_grid_idx", set_index):
            call(self, *arguments, **options)

    with mock.patch.object(GridExecutor, "__call__", call_end):
        yield
