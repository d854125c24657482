"""Runs a model's host code with none of its arithmetic, to see what it would launch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OURS = torch._C.DispatchKey.CompositeExplicitAutograd
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE = _ALLOCATIONS | {"_unsafe_view", "lift_fresh", "promote_types"}


class DryRun(TorchDispatchMode):
    """Gives each of PyTorch's operators untouched memory of the right layout as its result.

    Our own operators run, and so do their launchers. `observe(operator, args, kwargs, result)` sees
    every operator that would launch a kernel, and `allocated(result)` every new tensor.
    """

    def __init__(self, observe=lambda *_: None, allocated=lambda _: None):
        super().__init__()
        self.observe, self.allocated = observe, allocated

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Inside one of our operators, nothing has yet taken `to` or `matmul` apart.
        ours = operator.namespace == "hmstunet"
        if ours or torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            with self:
                return operator._op_dk(_OURS if ours else _COMPOSITE, *args, **kwargs)
        name = operator.overloadpacket.__name__
        if operator.is_view or name in _FREE or operator.namespace != "aten":
            result = operator(*args, **kwargs)
            if name in _ALLOCATIONS:
                self.allocated(result)
            return result
        if operator._schema.is_mutable:
            result = kwargs.get("out", args[0]) if operator._schema.returns else None
        else:
            on_meta = tree_map_only(torch.Tensor, _on("meta"), args)
            device = {"device": "meta"} if "device" in kwargs else {}
            if "out_dtype" in str(operator._schema):  # Only CUDA has it.
                shapes = operator.overloadpacket(*on_meta[:-1]).to(on_meta[-1])
            else:
                shapes = operator(*on_meta, **kwargs | device)
            if name.startswith("convolution") and args[0].stride(1) == 1:
                shapes = tree_map_only(torch.Tensor, _channels_last, shapes)  # As cuDNN gives them.
            result = tree_map_only(torch.Tensor, _on("cpu"), shapes)
            self.allocated(result)
        self.observe(operator, args, kwargs, result)
        return result


def _channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def _on(device):
    return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
