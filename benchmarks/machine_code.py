"""What the compilers make of the GPU kernels: `python -m benchmarks.machine_code`. Needs no GPU.

These are counts of instructions and registers, and no timings.
"""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import results
from benchmarks.tables import machine_code_table
from hmstunet.doctor import versions
from tests.support.compile_for_gpu import FULL_CASES, launches
from tests.support.sass import extension_kernels


def main(
    out: Annotated[Path | None, typer.Option(help="Also write every kernel's row here.")] = None,
) -> None:
    rows = []
    for architecture in (80, 90):
        for row in launches(architecture, tuple(FULL_CASES)) + extension_kernels(architecture):
            row.pop("grids", None)
            rows.append({"architecture": architecture, **row})
    print(machine_code_table(rows))
    if out:
        out.unlink(missing_ok=True)
        for row in [{"versions": versions()}, *rows]:
            results.append(out, row)


if __name__ == "__main__":
    typer.run(main)
