"""Compiles the Triton kernels through their real launchers, and describes each launch.

    python -m harness.compile_for_gpu 90 '{"op": "attention", "plan": "tall", ...}'

prints JSON. Run it in its own process, without TRITON_INTERPRET; `launches` does that.
"""

import functools
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch

from hmstunet_kernels.declaration import REFERENCE, Images, Problem
from hmstunet_kernels.ops import OPS
from hmstunet_kernels.tuning.sample import Sample

from .dry_run import DryRun
from .routing import cpu_as_gpu
from .sass import disassemble
from .stub_driver import StubDriver

# Sizes of 1 and multiples of 16 are what Triton would otherwise compile for.
MAPS = [(2, 32, 32), (1, 1, 1), (3, 17, 33)]
# Past the limit of a grid's other axes.
MAPS += [(70_000, 1, 1), (1, 70_000, 1), (1, 1, 70_000)]


def model_cases(dtypes=("bfloat16",), *, every_plan=False, shapes=slice(None)):
    """Each Triton op at the model's widths: in every plan, or in its first own one."""
    cases = []
    for op in OPS.values():
        if "cuda" in op.kernels and op.kernels["cuda"].language == "Triton":
            plans = [plan for plan in op.plans("cuda") if plan != REFERENCE]
            cases += [
                {"op": op.name, "plan": plan, "dtype": dtype, "shape": shape._asdict()}
                for plan in plans[: None if every_plan else 1]
                for dtype in dtypes
                for shape in op.in_model(Images(1, 32, 32))[shapes]
            ]
    return cases


def launches(architecture, cases):
    """A row for each kernel of each case. A case's shape need give only what is unusual."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __spec__.name, str(architecture), *map(json.dumps, cases)]
    root = Path(__file__).parents[1]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def _run(case, batch, height, width):
    op = OPS[case["op"]]
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in case["shape"].items()}
    shape = op.in_model(Images(1, 32, 32))[0]._replace(**fields)
    if op.name == "relu_norm" and batch * height * width == 1:
        return  # One pixel has no variance.
    sizes = {"batch": batch, "height": height, "width": width}
    shape = shape._replace(**{name: sizes[name] for name in sizes.keys() & set(shape._fields)})
    dtype = getattr(torch, case["dtype"])
    with torch.device("meta"):
        drawn = op.draw(shape, dtype)
    inputs = [x if x is None else torch.empty_like(x, device="cpu") for x in drawn]
    sample = Sample(Problem(op, shape, dtype, torch.device("cpu"), inputs=inputs))
    with DryRun():
        sample.run(case["plan"])


def _describe(case, driver):
    builds = defaultdict(list)  # By kernel, and by its turn among that kernel's launches in a call.
    for size in MAPS if "height" in OPS[case["op"]].small[0]._fields else MAPS[:3]:
        driver.launches.clear()
        with cpu_as_gpu():
            _run(case, *size)
        turns = Counter()
        for launch in driver.launches:
            builds[launch.name, turns[launch.name]].append(launch)
            turns[launch.name] += 1
    for (name, _), same in builds.items():
        first = same[0]
        code = _machine_code(first.cubin, driver.architecture)
        yield {
            **case,
            "kernel": name,
            "builds": len({launch.function for launch in same}),
            "grids": [launch.grid for launch in same],
            "shared_bytes": first.shared_bytes,
            "computes_a_product": _computes_a_product(name, first.constants[-1].values),
            "per_element": _per_element(first, code),
            **code.summary(first.threads),
        }


@functools.cache
def _machine_code(cubin, architecture):
    return disassemble(cubin, architecture)[0]


def _computes_a_product(name, tile):
    return bool(tile.get("DEPTH")) or "BAND" in tile or "banded" in name


def _per_element(launch, code):
    """Instructions that a thread runs for each output, in the kernels that instructions bound."""
    tile = launch.constants[-1].values
    if launch.name.startswith("attention"):
        trips, elements = (
            1,
            tile["ROWS"] * tile["COLUMNS"] * tile["HEADS_PER_BLOCK"] * tile["BLOCK_D"],
        )
    elif launch.name.startswith("depthwise"):
        trips, elements = tile["K"], tile["LINES"] * tile["RUN"] * tile["BLOCK_C"]
        if "taps" in launch.name:  # It loops over blocks of pixels, and is given at least eight.
            trips, elements = 8, 8 * elements
    else:
        return None
    return code.executed(trips if code.looped else 1) * launch.threads / elements


if __name__ == "__main__":
    stub = StubDriver.activate(int(sys.argv[1]))
    print(json.dumps([row for case in sys.argv[2:] for row in _describe(json.loads(case), stub)]))
