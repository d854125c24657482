"""The accuracy rule, and the pieces that tests of it share."""

from pathlib import Path

import numpy as np
import torch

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
    """Against float64, each error is at most 3x PyTorch's own plus one unit in the last place."""
    for index, (a, b, truth) in enumerate(zip(ours, pytorch, exact, strict=True)):
        assert a.shape == truth.shape and a.dtype == b.dtype, f"result {index}"
        if truth.numel():
            info = torch.finfo(a.dtype)
            unit = info.eps * max(truth.abs().max().item(), info.tiny)
            error, allowed = (
                (a - truth).abs().max().item(),
                3 * (b - truth).abs().max().item() + unit,
            )
            assert error <= allowed, f"result {index}: error {error:.3g}, allowed {allowed:.3g}"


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
