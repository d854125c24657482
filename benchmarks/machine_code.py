"""What the compilers make of the GPU kernels: `python -m benchmarks.machine_code`. Needs no GPU.

These are counts of instructions and registers, and no timings.
"""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import results
from benchmarks.tables import machine_code_table
from harness.compile_for_gpu import launches, model_cases
from harness.sass import extension_kernels
from hmstunet_kernels.machine import versions


def main(
    out: Annotated[Path | None, typer.Option(help="Also write every kernel's row here.")] = None,
) -> None:
    rows, cases = [], model_cases(every_plan=True)
    for architecture in (80, 90):
        for row in launches(architecture, cases) + extension_kernels(architecture):
            row.pop("grids", None)
            rows.append({"architecture": architecture, **row})
    print(machine_code_table(rows))
    if out:
        out.unlink(missing_ok=True)
        for row in [{"versions": versions()}, *rows]:
            results.append(out, row)


if __name__ == "__main__":
    typer.run(main)
