"""One small call of each differentiable op, for the tests of what all of them must do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import hmstunet_kernels as kernels
from tests.support.accuracy import random


@dataclass(frozen=True)
class Case:
    family: str
    public: Callable
    shapes: Callable
    """From the map's height and width to the shapes of the inputs and then of the output."""

    def __call__(self, *inputs, backend="fused"):
        return self.public(*inputs, backend=backend)

    def draw(self, device, height=3, width=4):
        """(inputs, grad_out)."""
        *inputs, grad_out = (random(*s, device=device) for s in self.shapes(height, width))
        return inputs, grad_out


def _attention(family):
    public = functools.partial(kernels.dilated_attention, dilations=(2,))
    return Case(family, public, lambda h, w: [(2, h, w, 2, 8)] * 4)


def _packed(family):
    public = functools.partial(kernels.dilated_attention_packed, dilations=(1,), border="mask")
    return Case(family, public, lambda h, w: [(2, h, w, 3, 2, 8), (2, h, w, 2, 8)])


def _depthwise(family):
    def shapes(h, w):
        return [(1, h, w, 8), (8, 1, 3, 3), (8,), (8,), (8,), (1, h, w, 8)]

    return Case(family, kernels.depthwise_conv_norm, shapes)


CASES = {
    "attention-cpu": _attention("cpu"),
    "attention-gpu": _attention("gpu"),
    "packed-cpu": _packed("cpu"),
    "packed-gpu": _packed("gpu"),
    "dynamic_conv-gpu": Case(
        "gpu",
        kernels.dynamic_conv2d,
        lambda h, w: [
            (2, 8, h, w),
            (4, 6, 8, 3, 3),
            (2, 4),
            (2, 3, 3),
            (2, 8),
            (2, 6),
            (2, 6, h, w),
        ],
    ),
    "depthwise-cpu": _depthwise("cpu"),
    "depthwise-gpu": _depthwise("gpu"),
}
