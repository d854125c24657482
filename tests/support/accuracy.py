"""The accuracy rule, and the pieces that tests of it share."""

from pathlib import Path

import numpy as np
import torch

from hmstunet_kernels.accuracy import disagreement

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def golden(name, device):
    with np.load(Path(__file__).parents[1] / "golden" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def random(*shape, dtype=torch.float32, device="cpu"):
    """The same values on every device."""
    return torch.randn(shape).to(device, dtype)


def outputs_and_gradients(function, inputs, grad_out, dtype=None):
    """`[output, gradient of each input that isn't None]`. Inputs keep their strides."""
    if dtype:
        inputs, grad_out = [x if x is None else x.to(dtype) for x in inputs], grad_out.to(dtype)
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [x for x in leaves if x is not None], grad_out)]


def assert_within_rule(ours, pytorch, exact):
    assert (fault := disagreement(ours, pytorch, exact)) is None, fault


def assert_accurate(fused, reference, inputs, grad_out):
    """The rule, for an op's output and all its gradients."""
    assert_within_rule(
        outputs_and_gradients(fused, inputs, grad_out),
        outputs_and_gradients(reference, inputs, grad_out),
        outputs_and_gradients(reference, inputs, grad_out, torch.float64),
    )


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
