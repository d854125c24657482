"""Fused kernels for ConvNeXt, dilated window attention, dynamic convolution and transport."""

from .attention.module import DilatedAttention
from .attention.op import dilated_attention, dilated_attention_packed
from .backend import Backend, BackendUnavailableError
from .convnext_block.op import convnext_block
from .depthwise.op import depthwise_conv_norm
from .dynamic_conv.module import DynamicConv2d
from .dynamic_conv.op import aggregate_kernels, dynamic_conv2d
from .ops import OpStatus, backend_for, op_status
from .sinkhorn.op import sinkhorn
from .tuning.results import Tuning
from .tuning.tune import tune

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "DilatedAttention",
    "DynamicConv2d",
    "OpStatus",
    "Tuning",
    "aggregate_kernels",
    "backend_for",
    "convnext_block",
    "depthwise_conv_norm",
    "dilated_attention",
    "dilated_attention_packed",
    "dynamic_conv2d",
    "op_status",
    "sinkhorn",
    "tune",
]
