"""Bad input raises an error that names the argument, and backends say why they cannot run."""

import contextlib
import warnings

import pytest
import torch
from torch import ones

import hmstunet_kernels as kernels
from hmstunet_kernels import BackendUnavailableError, backend, native

GOOD = {
    "dilated_attention": dict.fromkeys("qkv", ones(1, 2, 2, 12, 4)),
    "dilated_attention_packed": {"qkv": ones(1, 2, 2, 3, 12, 4)},
    "dynamic_conv2d": {
        "x": ones(2, 5, 4, 4),
        "weight": ones(4, 6, 5, 3, 3),
        "kernel_gate": ones(2, 4),
        "spatial_gate": ones(2, 3, 3),
        "in_gate": ones(2, 5),
        "out_gate": ones(2, 6),
    },
    "sinkhorn": {
        "density": ones(2, 4, 4),
        "points": ones(5, 2),
        "offsets": torch.tensor([0, 2, 5]),
    },
    "convnext_block": {
        "x": ones(1, 4, 4, 8),
        "conv_weight": ones(8, 1, 7, 7),
        **dict.fromkeys(["conv_bias", "norm_weight", "norm_bias", "fc2_bias", "scale"], ones(8)),
        "fc1_weight": ones(32, 8),
        "fc1_bias": ones(32),
        "fc2_weight": ones(8, 32),
        "sample_scale": ones(1),
    },
    "depthwise_conv_norm": {
        "x": ones(1, 4, 4, 8),
        "weight": ones(8, 1, 7, 7),
        **dict.fromkeys(["bias", "norm_weight", "norm_bias"], ones(8)),
    },
}


def call(op, **changes):
    return getattr(kernels, op)(**GOOD[op] | changes)


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in GOOD for name in GOOD[op]])
def test_wrong_rank_dtype_type_or_device(op, name):
    good = GOOD[op][name]
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        call(op, **{name: good[None]})
    for bad in (good.bool(), good.numpy()):
        with pytest.raises(TypeError, match=f"^{name} must be"):
            call(op, **{name: bad})
    if len(GOOD[op]) > 1:
        with pytest.raises(ValueError, match=r"must be on .* like the other inputs"):
            call(op, **{name: good.to("meta")})


@pytest.mark.parametrize("which", ["auto", "reference"])
@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("dilated_attention", {"dilations": (1,) * 5}, "12 heads cannot be split over 5 dilations"),
        ("dilated_attention", {"dilations": ()}, "0 dilations"),
        ("dilated_attention", {"dilations": (1, 0)}, "dilations must be from 1"),
        ("dilated_attention", {"dilations": 2}, "dilations must be a tuple"),
        ("dilated_attention", {"kernel_size": 4}, "kernel_size must be odd"),
        ("dilated_attention", {"kernel_size": (3, 3)}, "kernel_size must be an int"),
        ("dilated_attention", {"border": "wrap"}, "border must be"),
        ("dilated_attention", {"scale": float("nan")}, "scale must be finite"),
        ("dilated_attention", {"k": ones(1, 2, 3, 12, 4)}, r"k must have shape \[1, 2, 2, 12, 4\]"),
        ("dilated_attention", {"v": ones(1, 2, 2, 12, 4).half()}, "v must be torch.float32 like q"),
        ("dilated_attention", {"backend": "triton"}, "backend must be"),
        ("dilated_attention_packed", {"qkv": ones(1, 2, 2, 3, 12, 0)}, "qkv needs at least one"),
        ("dynamic_conv2d", {"weight": ones(4, 6, 5, 2, 2)}, "size of weight must be odd"),
        ("dynamic_conv2d", {"weight": ones(4, 6, 5, 3, 1)}, "weight must hold square"),
        ("dynamic_conv2d", {"kernel_gate": ones(3, 4)}, r"kernel_gate must have shape \[2, 4\]"),
        ("dynamic_conv2d", {"x": ones(2, 5, 4, 4).double()}, "x must be torch.float32 like weight"),
        ("dynamic_conv2d", {"stride": 0}, "stride must be from 1"),
        ("sinkhorn", {"offsets": torch.tensor([0, 4, 3])}, "offsets must not decrease"),
        ("sinkhorn", {"offsets": torch.tensor([0, 2, 6])}, "offsets must lie within the 5 points"),
        ("sinkhorn", {"offsets": torch.tensor([-1, 2, 5])}, "offsets must lie within"),
        ("sinkhorn", {"points": ones(5, 2).index_fill(0, torch.tensor(3), torch.nan)}, "row 3"),
        ("sinkhorn", {"points": ones(5, 2) * torch.inf}, "points must be finite"),
        ("sinkhorn", {"reg": 0}, "reg must be finite and above 0"),
        ("sinkhorn", {"iterations": 0}, "iterations must be from 1"),
        ("depthwise_conv_norm", {"weight": ones(8, 1, 7, 5)}, "weight must have shape"),
    ],
)
def test_bad_values(op, changes, message, which):
    with pytest.raises((ValueError, TypeError), match=message):
        call(op, **{"backend": which} | changes)


@pytest.mark.parametrize(
    ("op", "changes", "reason"),
    [
        ("depthwise_conv_norm", {"weight": ones(8, 1, 9, 9)}, "k up to 7"),
        ("dilated_attention", {"kernel_size": 9}, "kernel_size up to 7, got 9"),
        ("dilated_attention_packed", {"qkv": ones(1, 1, 1, 3, 3, 130)}, "up to 128, got 130"),
        ("sinkhorn", {"density": ones(2, 4, 4).double()}, "got torch.float64"),
    ],
)
def test_fused_raises_where_auto_takes_the_reference(op, changes, reason):
    with pytest.raises(BackendUnavailableError, match=reason):
        call(op, **changes, backend="fused")
    with warnings.catch_warnings(action="error"):  # On the CPU that is no news.
        result = call(op, **changes)
    torch.testing.assert_close(result, call(op, **changes, backend="reference"))


def test_auto_warns_once_on_a_gpu(gpu):
    backend._warn_once.cache_clear()
    qkv = ones(1, 1, 1, 3, 3, 130, device=gpu.device)
    with pytest.warns(RuntimeWarning, match="attention falls back .* got 130") as caught:
        for _ in range(3):
            kernels.dilated_attention_packed(qkv)
    assert len(caught) == 1


def test_auto_leaves_the_depthwise_to_cudnn_until_it_is_tuned(gpu):
    statuses = {status.op: status for status in kernels.op_status(gpu.device)}
    assert (statuses["attention"].backend, statuses["depthwise"].backend) == ("fused", "reference")
    assert statuses["depthwise"].can_fuse
    assert kernels.backend_for("depthwise", "fused", gpu.device) == "fused"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no driver")
def test_a_missing_driver_is_a_reason_and_not_a_crash(monkeypatch):
    monkeypatch.setattr(native, "current_device", lambda device: contextlib.nullcontext())
    reason = backend.toolchain_problem.__wrapped__("CUDA", torch.device("cuda", 0))
    assert "built with CUDA 1" in reason and "driver" in reason and native.REBUILD in reason
