"""Compiles the model's Triton kernels through their real launchers, and describes each launch.

    python -m tests.support.compile_for_gpu 90

prints JSON. Run it in its own process, without TRITON_INTERPRET; `launches` does that.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from hmstunet_kernels import depthwise_conv_norm, dilated_attention_packed

from .routing import cpu_as_gpu
from .sass import disassemble
from .stub_driver import StubDriver

# Sizes of 1 and multiples of 16 are what Triton would otherwise compile for.
MAPS = [(2, 32, 32), (1, 1, 1), (3, 17, 33), (70_000, 1, 1), (1, 70_000, 1), (1, 1, 70_000)]
MODEL_CASES = [
    *(f"attention:bfloat16:{d}" for d in (16, 32, 64)),
    *(f"attention:{dtype}:16" for dtype in ("float32", "float16")),
    *(f"depthwise:bfloat16:{channels}" for channels in (96, 768)),
]
FULL_CASES = [
    *(f"attention:{t}:{d}" for t in ("bfloat16", "float16", "float32") for d in (8, 16, 32, 64)),
    *(f"depthwise:{t}:{c}" for t in ("bfloat16", "float32") for c in (96, 192, 384, 768)),
]


@functools.cache
def launches(architecture, cases=tuple(MODEL_CASES)):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __spec__.name, str(architecture), *cases]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def _run(case, shape):
    """A case is op:dtype:width, and for attention may go on with :kernel_size:border."""
    op, dtype, width, *window = case.split(":")
    new = functools.partial(torch.empty, dtype=getattr(torch, dtype), requires_grad=True)
    width = int(width)
    if op == "attention":
        options = {"kernel_size": int(window[0]), "border": window[1]} if window else {}
        inputs = [new(*shape, 3, 12, width)]
        out = dilated_attention_packed(*inputs, **options, backend="fused")
    else:
        inputs = [new(*shape, width), new(width, 1, 7, 7), *new(3, width)]
        out = depthwise_conv_norm(*inputs, backend="fused")
    torch.autograd.grad(out, inputs, out.detach())


def _describe(case, architecture, driver):
    driver.launches.clear()
    with cpu_as_gpu():
        for shape in MAPS:
            _run(case, shape)
    for name in dict.fromkeys(launch.name for launch in driver.launches):
        same = [launch for launch in driver.launches if launch.name == name]
        first = same[0]
        (code,) = disassemble(first.cubin, architecture)
        tile = first.constants[-1].values
        channels = tile.get("BLOCK_C") or tile["HEADS_PER_BLOCK"] * tile["BLOCK_D"]
        elements = tile["ROWS"] * tile["COLUMNS"] * channels / first.threads
        yield {
            "case": case,
            "kernel": name,
            "builds": len({launch.function for launch in same}),
            "grids": [launch.grid for launch in same],
            "shared_bytes": first.shared_bytes,
            # A loop's instructions run more than once, so only straight code has this figure.
            "per_element": code.instructions / elements if "attention" in case else None,
            **code.summary(first.threads),
        }


if __name__ == "__main__":
    stub = StubDriver.activate(int(sys.argv[1]))
    rows = [row for case in sys.argv[2:] for row in _describe(case, stub.architecture, stub)]
    print(json.dumps(rows))
