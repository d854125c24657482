"""The kernels that torch.compile would launch on a GPU, found with no GPU.

Autograd cannot run on fake CUDA tensors without a driver. So AOTAutograd traces on the CPU, and its
two graphs are moved to a fake A100 and given to Inductor's scheduler, which decides what is fused.
This leans on Inductor's private interfaces.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, decomposition, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .kernel_counts import Kernel, cudas_autocast, library_kernels

CUDA = torch.device("cuda", 0)


class _Traced(Exception):
    """Stops torch.compile before it runs anything."""


def count_compiled(module, inputs):
    """The kernels of a forward and a backward under bf16 autocast, and the bytes saved between."""
    graphs = []

    def keep(graph, _inputs, is_backward=False, **_):
        graphs.append((graph, is_backward))
        return torch._functorch.aot_autograd.make_boxed_func(lambda *_: None)

    def compiler(graph, example_inputs):
        compile_fx.compile_fx(graph, example_inputs, inner_compile=keep)
        raise _Traced

    torch.compiler.reset()
    with (
        cudas_autocast(),
        mock.patch.object(decomposition, "is_gpu", lambda _: True),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._inductor.config.patch(force_disable_caches=True, compile_threads=1),
        torch.autocast("cpu", torch.bfloat16),
    ):
        try:
            torch.compile(module, backend=compiler, fullgraph=True, dynamic=False)(*inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, _Traced):
                raise
    saved = _saved_bytes(graphs[0][0].graph)
    return [kernel for graph in graphs for kernel in _schedule(*graph)], saved


def _saved_bytes(graph):
    def sizes(nodes):
        storages = (node.meta["val"].untyped_storage() for node in nodes if node is not None)
        return {StorageWeakRef(storage): storage.nbytes() for storage in storages}

    given = sizes(graph.find_nodes(op="placeholder"))
    outputs = sizes(tree_leaves(graph.output_node().args))
    return sum(size for storage, size in outputs.items() if storage not in given)


@contextlib.contextmanager
def _a100():
    hints = DeviceProperties("cuda", 0, 108, 80, 8, 65536, 2048, 1024, 32)
    device = SimpleNamespace(**hints._asdict(), minor=0, name="A100", L2_cache_size=40 << 20)
    with (
        mock.patch.object(DeviceProperties, "create", lambda _: hints),
        mock.patch("torch.cuda.get_device_properties", lambda *_: device),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (8, 0)),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: device),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
    ):
        yield


def _move_to_cuda(module, mode):
    """Returns the graph's new inputs."""
    inputs = []
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
        if node.op == "placeholder":
            x = node.meta["val"]
            with mode:
                inputs.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA))
    module.recompile()
    return inputs


def _schedule(module, is_backward):
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)), V.set_fake_mode(mode), _a100():
        inputs = _move_to_cuda(module, mode)
        compile_fx.record_original_output_strides(module)
        compile_fx.view_to_reshape(module)
        with torch.no_grad():
            compile_fx.fake_tensor_prop(module, inputs)
        compile_fx._recursive_post_grad_passes(module, is_inference=False)
        # `layout_opt` is what the benchmarks' `force_layout_optimization` sets.
        graph = GraphLowering(module, inputs, is_backward=is_backward, layout_opt=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            return [kernel for node in graph.scheduler.nodes for kernel in _kernels_of(node)]


def _kernels_of(node):
    if not node.is_extern() or isinstance(node.node, ir.MultiOutput):
        moved = node.get_read_write_buffers_sizes()
        return [Kernel("inductor's", moved)] if moved else []
    operator = node.node.op_overload.overloadpacket
    origins = node.node.origins
    call = next(n for n in origins if getattr(n.target, "overloadpacket", None) is operator)
    args = torch.fx.map_arg(call.args, lambda n: n.meta["val"])
    # Inductor fuses a convolution's bias into the next kernel.
    return list(library_kernels(operator.__name__, args, call.meta["val"], with_bias=False))
