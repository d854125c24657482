"""Results as tables and plots.

`python -m benchmarks.report FILE` prints a file's tables. With no file, it rewrites the tables and
the plot in the docs from benchmarks/results/.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.results import ROOT, Row, read

RESULTS = ROOT / "benchmarks" / "results"
MACHINE_CODE = RESULTS / "compiler" / "machine-code.jsonl"
STEP_COUNTS = RESULTS / "compiler" / "step-counts.json"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "timings.md"]
_SLOT = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def sections(rows: Sequence[Row]) -> dict[str, str]:
    details = {name: tables.op_tables(rows, op) for op, name in tables.OPS.items()}
    details["Plans"] = tables.sweep_table(rows)
    return {
        "summary": "\n\n".join(filter(None, [tables.summary(rows), tables.step_summary(rows)])),
        "step": tables.model_table(rows, "step"),
        "parts": tables.parts_table(rows),
        "share": tables.share_table(rows),
        "shipped": tables.shipped_table(rows),
        "memory": tables.memory_table(rows),
        "curve": tables.curve_table(rows),
        "inference": tables.model_table(rows, "inference"),
        "scaling": tables.scaling_table(rows),
        "application": tables.application_table(rows),
        "details": "\n\n".join(f"### {name}\n\n{text}" for name, text in details.items() if text),
    }


def hardware(rows: Sequence[Row]) -> str:
    run = rows[-1]["run"]
    cpu = f", {run['cpu']}" if run["device"] == "cpu" else ""
    return f"{run['machine']}{cpu}; torch {run['versions']['torch']}"


def updated_pages() -> dict[Path, str]:
    """Each page with its slots filled. A slot holds a section for every file of results."""
    files = [read(path) for path in sorted(RESULTS.glob("*.jsonl"))]
    slots: dict[str, list[str]] = {}
    for rows in files:
        for name, text in sections(rows).items():
            slots.setdefault(name, []).extend([f"*{hardware(rows)}*", text] * bool(text))
    if not any(rows[-1]["run"]["device"] == "cuda" for rows in files):
        slots["summary"].append("**GPU kernels: not yet measured on a GPU.**")
    compiled = [json.loads(line) for line in MACHINE_CODE.read_text().splitlines()]
    slots["machine-code"] = [tables.machine_code_table(compiled[1:])]
    slots["step-counts"] = [tables.step_counts_table(json.loads(STEP_COUNTS.read_text()))]

    def fill(slot: re.Match[str]) -> str:
        return slot[1] + "\n\n".join(slots[slot[2]]) + "\n" + slot[3]

    return {page: _SLOT.sub(fill, page.read_text(encoding="utf-8")) for page in PAGES}


def plot(rows: Sequence[Row], path: Path) -> None:
    """Each op's time against its size, forward and backward, at its first stage."""
    ops = {op: chosen for op in tables.OPS if (chosen := tables.training_cases(rows, op))}
    ops.pop("loss", None)
    figure = Figure((3.6 * len(ops), 3.3), dpi=110, layout="constrained")
    figure.suptitle(hardware(rows), fontsize="small")
    for axes, (op, chosen) in zip(
        figure.subplots(1, len(ops), squeeze=False)[0], ops.items(), strict=True
    ):
        first = min(case["fused"].get("stride", 0) for case in chosen)
        for colour, (rival, name) in enumerate(tables.NAMES.items()):
            timed = [case[rival] for case in chosen if "seconds" in case.get(rival, {})]
            points = sorted(
                (_megapixels(row), 1e3 * row["seconds"])
                for row in timed
                if row.get("stride", 0) == first
            )
            if points:
                axes.loglog(*zip(*points, strict=True), "o-", color=f"C{colour}", label=name, ms=4)
        axes.set(title=tables.OPS[op], xlabel="megapixels in the batch", ylabel="ms")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
    figure.savefig(path)


def _megapixels(row: Row) -> float:
    batch, height, width = map(int, row["input"].split("x"))
    return batch * height * width / 1e6


def main(file: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None) -> None:
    if file:
        if not (rows := read(file)):
            raise typer.BadParameter(f"{file} holds no measurements")
        print(hardware(rows), *filter(None, sections(rows).values()), sep="\n\n")
        return
    for page, text in updated_pages().items():
        page.write_text(text, encoding="utf-8")
    for path in RESULTS.glob("*.jsonl"):
        plot(read(path), ROOT / "docs" / "images" / f"{path.stem}.png")


if __name__ == "__main__":
    typer.run(main)
