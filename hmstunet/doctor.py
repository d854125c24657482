"""`hmstunet doctor`: versions, each op's backend, and its kernel against its reference."""

import json
import platform
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from statistics import median
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from torch import Tensor

import hmstunet_kernels as kernels
from hmstunet_kernels import Backend

TOLERANCE = 1e-3
"""Of the largest value, in fp32. Right kernels stay under 1e-5, and a wrong one is near 1."""

Trial = Callable[[Backend], list[Tensor]]


@dataclass(frozen=True)
class OpTiming:
    name: str
    fused_seconds: float
    reference_seconds: float


def _trials(device: torch.device) -> dict[str, Trial]:
    """Each op, forward and backward, at the model's first stage for four crops of 256 px."""
    generator = torch.Generator().manual_seed(0)

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def with_gradients(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> Trial:
        leaves = [x.requires_grad_() for x in inputs]

        def run(backend: Backend) -> list[Tensor]:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                out = function(*leaves, backend=backend)
                return [out, *torch.autograd.grad(out, leaves, grad)]

        return run

    density, points = new(4, 32, 32).abs(), new(800, 2).sigmoid() * 256
    offsets = torch.tensor([0, 50, 50, 300, 800], device=device)
    gates = new(4, 4), new(4, 3, 3), new(4, 192), new(4, 48)
    features = (4, 32, 32, 192)
    return {
        "attention": with_gradients(
            kernels.dilated_attention_packed, new(4, 32, 32, 12, 16), new(4, 32, 32, 3, 12, 16)
        ),
        "aggregation": with_gradients(
            kernels.aggregate_kernels, new(4, 48, 192, 3, 3), new(4, 48, 192, 3, 3), *gates
        ),
        "sinkhorn": lambda backend: list(
            kernels.sinkhorn(density, points, offsets, backend=backend)
        ),
        "depthwise": with_gradients(
            kernels.depthwise_conv_norm,
            new(*features),
            new(*features),
            new(192, 1, 7, 7),
            *new(3, 192),
        ),
    }


def _time(name: str, trial: Trial) -> OpTiming:
    def seconds(backend: Backend) -> float:
        def call() -> None:
            trial(backend)[-1].flatten()[0].item()  # Waits for a GPU.

        return median(timeit.repeat(call, repeat=9, number=1))  # The first may compile.

    return OpTiming(name, seconds("fused"), seconds("reference"))


def time_ops(device: torch.device) -> list[OpTiming]:
    """Fused against reference, for each op that `backend="auto"` fuses on `device`."""
    trials = _trials(device)
    return [_time(s.op, trials[s.op]) for s in kernels.op_status(device) if s.backend == "fused"]


def _examine(status: kernels.OpStatus, trial: Trial) -> dict[str, Any]:
    report = {"op": status.op, "backend": status.backend, "reason": status.reason, "ok": True}
    if not status.can_fuse:
        # A kernel that this device should have, and cannot run, is a fault of the install.
        return report | {"ok": not status.has_kernel}
    try:
        pairs = zip(trial("fused"), trial("reference"), strict=True)
        errors = [(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]
        error = torch.stack(errors).max().item()
    except Exception as failure:  # Whatever a first launch on a new GPU raises is the finding.
        return report | {"ok": False, "reason": f"its kernel failed: {failure}"}
    if not error <= TOLERANCE:
        return report | {
            "ok": False,
            "reason": f"its kernel is off by {error:.2g} of the largest value",
        }
    timing = asdict(_time(status.op, trial))
    del timing["name"]
    return report | {"error": error} | timing


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("hmstunet", "torch", "triton", "timm", "numpy"):
        found[package] = next((d.version for d in metadata.distributions(name=package)), None)
    return found | {"torch's CUDA": torch.version.cuda}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    if device.type == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU ({vectors}, {torch.get_num_threads()} threads)"
    return str(device)


def run(device: torch.device, as_json: bool) -> int:
    """Print the report. The exit code is 1 if a kernel of this device is missing or wrong."""
    trials = _trials(device)
    ops = [_examine(status, trials[status.op]) for status in kernels.op_status(device)]
    if as_json:
        print(json.dumps({"versions": versions(), "device": describe(device), "ops": ops}))
    else:
        _print_report(device, ops)
    return 0 if all(op["ok"] for op in ops) else 1


def _print_report(device: torch.device, ops: list[dict[str, Any]]) -> None:
    console = Console(highlight=False)
    console.print(", ".join(f"{name} {version}" for name, version in versions().items() if version))
    console.print(f"Device: {describe(device)}")
    table = Table("Op", "Backend", "Error", "Fused", "Reference", "Speed-up")
    for op in ops:
        cells = []
        if "error" in op:
            fused, reference = op["fused_seconds"], op["reference_seconds"]
            cells = [f"{op['error']:.0e}", f"{fused * 1e3:.2f} ms", f"{reference * 1e3:.2f} ms"]
            cells.append(f"{reference / fused:.1f}x")
        table.add_row(op["op"], op["backend"] if op["ok"] else "[red]FAILED", *cells)
    console.print(table)
    for op in ops:  # Outside the table, so that a command in a reason can be copied.
        console.print(escape(f"{op['op']}: {op['reason']}"), soft_wrap=True)
