"""The results file: JSON lines, appended as they are measured, so that a crash loses one at most.

A line with the key "machine" describes the run that wrote the lines after it.
"""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

Row = dict[str, Any]
ROOT = Path(__file__).parents[1]
KEY = ("op", "input", "stride", "dtype", "passes", "rival")


def append(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def describe_machine() -> Row:
    from benchmarks.timing import DEVICE, copy_bandwidth
    from hmstunet_kernels.machine import describe, versions

    info = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    cpu = dict(re.findall(r"^(cpu family|model)\s*: (.*)", info, re.MULTILINE))
    commit = subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null")
    return {
        "machine": describe(DEVICE),
        "device": DEVICE.type,
        "cpu": f"family {cpu.get('cpu family')} model {cpu.get('model')}",
        "copy_gb_per_second": round(copy_bandwidth() / 1e9, 1),
        "versions": versions(),
        "commit": commit or "unknown",
    }


def read(path: Path) -> list[Row]:
    """The latest measurement of each thing, with its run's description under "run"."""
    run, rows = {}, {}
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        if "machine" in row:
            run = row
        elif "op" in row:
            rows[tuple(row.get(name) for name in KEY)] = row | {"run": run}
    return list(rows.values())
