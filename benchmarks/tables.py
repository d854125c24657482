"""Markdown tables of benchmark rows."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from benchmarks.results import KEY, Row

NAMES = {
    "fused": "Ours",
    "checkpointing": "Ours, checkpointing",
    "published": "Published form",
    "eager": "Plain, eager",
    "reference": "Reference",
    "compiled": "torch.compile",
    "flex": "FlexAttention",
    "onnxruntime": "onnxruntime",
}
OPS = {
    "convnext_block": "ConvNeXt block",
    "attention": "Attention",
    "sinkhorn": "Sinkhorn",
    "loss": "Whole loss",
    "depthwise": "Depthwise 7 x 7 + LayerNorm",
    **{f"dynamic_conv_mixing_{k}x{k}": f"Dynamic convolution's mixing, {k} x {k}" for k in (1, 3)},
    **{f"dynamic_conv_whole_{k}x{k}": f"Dynamic convolution, {k} x {k}" for k in (1, 3)},
}
Case = dict[str, Row]  # One thing's rows, by rival.


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    body = ["| " + " | ".join(map(str, line)) + " |" for line in lines]
    rule = "|" + "---|" * len(header)
    return "\n".join(["| " + " | ".join(header) + " |", rule, *body]) if body else ""


def cases(rows: Iterable[Row], op: str) -> list[Case]:
    """An op's cases in which ours was timed, from small to large."""
    found: dict[tuple[object, ...], Case] = defaultdict(dict)
    for row in rows:
        if row["op"] == op:
            case = found[tuple(row.get(name) for name in KEY[:-1])]
            case[row["rival"]] = row
            if "ours_seconds" in row:  # In case -k has left out our own row.
                own = {name: row[name] for name in (*KEY, "run") if name in row}
                case.setdefault("fused", own | {"seconds": row["ours_seconds"]})

    def order(case: Case) -> tuple[object, ...]:
        ours = case["fused"]
        batch, height, width = map(int, ours["input"].split("x"))
        return ours.get("dtype"), ours.get("passes"), height * width, batch, ours.get("stride")

    return sorted(
        (case for case in found.values() if "seconds" in case.get("fused", {})), key=order
    )


def against(case: Case, rival: str = "best") -> Row | None:
    """A rival's row, if it was timed in turns with ours. The best is the one we lead by least."""
    names = set(case) - {"fused", "checkpointing"} if rival == "best" else {rival} & set(case)
    paired = [case[name] for name in names if "ratios" in case[name]]
    return min(paired, key=lambda row: row["ratios"][1], default=None)


def is_complete(case: Case) -> bool:
    """Without the compiled rival, the best that was timed need not be the best that there is."""
    return "compiled" in case


def speed_up(case: Case, rival: str = "best") -> float | None:
    """The median over the rounds of a rival's time over ours."""
    row = against(case, rival)
    return row["ratios"][1] if row and (rival != "best" or is_complete(case)) else None


def with_spread(case: Case, rival: str = "best") -> str:
    if rival == "best" and not is_complete(case):
        return "incomplete"
    row = against(case, rival)
    return _ratios(row) if row else ""


def _ratios(row: Row) -> str:
    low, median, high = map(times, row["ratios"])
    return f"{median} ({low[:-1]}-{high[:-1]})"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 3 else 2}f}x"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _milliseconds(row: Row) -> str:
    return "out of memory" if row.get("out_of_memory") else figure(1e3 * row["seconds"])


def _mebibytes(row: Row) -> str:
    size = row.get("reserved_bytes") if row["op"] == "step" else None
    size = size or row.get("peak_bytes")
    return "" if size is None else figure(size / 2**20)


def _label(row: Row) -> str:
    stride = f", stride {row['stride']}" if "stride" in row else ""
    return row["input"].replace("x", " x ") + stride


def training_cases(rows: Sequence[Row], op: str) -> list[Case]:
    """Forward and backward at 512 px and up, in the dtype that training uses on the device."""
    chosen = []
    for case in cases(rows, op):
        ours = case["fused"]
        dtype = "bfloat16" if ours["run"]["device"] == "cuda" else "float32"
        large = int(ours["input"].split("x")[1]) >= 512
        if large and ours["passes"] == "both" and ours.get("dtype", dtype) == dtype:
            chosen.append(case)
    return chosen


def summary(rows: Sequence[Row]) -> str:
    lines = []
    for op, name in OPS.items():
        chosen = training_cases(rows, op)
        published, best = (
            [ratio for case in chosen if (ratio := speed_up(case, rival))]
            for rival in ("published", "best")
        )
        means = [times(geometric_mean(r)) if r else "" for r in (published, best)]
        if not all(map(is_complete, chosen)):
            lines.append([name, means[0], "incomplete", "", len(chosen)])
        elif best:
            lines.append([name, *means, times(min(best)), len(best)])
    header = ["Forward + backward", "vs published form", "vs best rival", "Worst shape", "Shapes"]
    return table(header, lines)


def op_tables(rows: Sequence[Row], op: str) -> str:
    """Every case of an op: a table for each dtype and kind of pass."""
    parts = []
    for (dtype, passes), group in itertools.groupby(
        cases(rows, op), lambda case: (case["fused"].get("dtype"), case["fused"].get("passes"))
    ):
        chosen = list(group)
        rivals = [name for name in NAMES if any(name in case for case in chosen)]
        header = ["Input", *(f"{NAMES[name]}, ms" for name in rivals), "vs best rival"]
        lines = []
        for case in chosen:
            ours, others = case["fused"], [r for name, r in case.items() if name != "fused"]
            others = sorted((r for r in others if "seconds" in r), key=lambda r: r["peak_bytes"])
            share = ours.get("share_of_copy")
            lines.append(
                [
                    _label(ours),
                    *(_milliseconds(case[name]) if name in case else "" for name in rivals),
                    with_spread(case),
                    f"{share * ours['run']['copy_gb_per_second']:.1f} ({share:.0%})"
                    if share
                    else "",
                    " / ".join(map(_mebibytes, [ours, *others[:1]])),
                    *([figure(1e6 * ours["host_seconds"])] if "host_seconds" in ours else []),
                ]
            )
        header += ["GB/s (of a copy)", "Peak MiB: ours / leanest rival"]
        header += ["Host time, µs"] * ("host_seconds" in chosen[0]["fused"])
        title = "Forward" if passes == "forward" else "Forward + backward"
        parts += [f"{title}, {dtype or 'float32'}:", table(header, lines)]
    return "\n\n".join(parts)


def model_table(rows: Sequence[Row], op: str) -> str:
    """A line for each rival of the training step, or of inference."""
    lines = []
    for case in cases(rows, op):
        for name in filter(case.__contains__, NAMES):
            row, cells = case[name], ["out of memory", "", "", "", ""]
            if "seconds" in row:
                batch, height, width = map(int, row["input"].split("x"))
                cells = [
                    figure(batch / row["seconds"]),
                    with_spread(case, name),
                    figure(1e9 * row["seconds"] / (batch * height * width)),
                    _mebibytes(row),
                    figure(row["first_call_seconds"]) if "first_call_seconds" in row else "",
                ]
            lines.append([f"{_label(row)}, {row['dtype']}", NAMES[name], *cells])
    header = ["Input", "Build", "Images/s", "Ours is", "ns/pixel", "Peak MiB", "Start-up, s"]
    return table(header, lines)


def step_summary(rows: Sequence[Row]) -> str:
    lines = [
        [_label(case["fused"]), *(with_spread(case, r) for r in ("published", "best"))]
        for case in cases(rows, "step")
    ]
    return table(["Whole training step", "vs published form", "vs best rival"], lines)


def parts_table(rows: Sequence[Row]) -> str:
    lines = []
    for op in dict.fromkeys(row["op"] for row in rows if row["op"].startswith("part_")):
        for case in cases(rows, op):
            if row := against(case, "published"):
                name = f"{op.removeprefix('part_')}, {_label(row)}"
                cells = (figure(1e3 * row[key]) for key in ("ours_seconds", "seconds"))
                lines.append([name, *cells, _ratios(row)])
    return table(["Part", "Ours, ms", "Published form, ms", "Ours is"], lines)


def share_table(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        if row["op"] == "share":
            low, median, high = (f"{share:.0%}" for share in row["shares"])
            work = "training" if row["passes"] == "both" else "counting"
            name = row["input"].replace(", ", f", {work}, ")
            lines.append([name, f"{median} ({low[:-1]}-{high[:-1]})", row["gflops"]])
    return table(["Network", "Share of the best matrix-product rate", "That rate, GFLOP/s"], lines)


def shipped_table(rows: Sequence[Row]) -> str:
    lines = [
        [_label(row), figure(1e3 * row["ours_seconds"]), _milliseconds(row), _ratios(row)]
        for row in rows
        if row["op"] == "shipped" and "ratios" in row
    ]
    return table(["The shipped network", "Ours, ms", "onnxruntime, ms", "Ours is"], lines)


def memory_table(rows: Sequence[Row]) -> str:
    saved = {row["rival"]: row["saved_bytes"] for row in rows if row["op"] == "saved"}
    sides = {row["rival"]: row["side"] for row in rows if row["op"] == "largest_crop"}
    lines = [
        [NAMES[name], figure(size / 2 / 2**20), f"{size / saved['published']:.0%}"]
        + [sides.get(name, "")] * bool(sides)
        for name, size in saved.items()
        if "published" in saved
    ]
    header = ["Build", "MiB saved for backward, per 512 px crop in fp32", "Share"]
    return table(header + ["Largest crop, px"] * bool(sides), lines)


def curve_table(rows: Sequence[Row]) -> str:
    names = NAMES | {"nudged": "Reference, rate x 1.000001"}
    curves = [row for row in rows if row["op"] == "curve"]
    ends = [r["window"] * (i + 1) for r in curves[:1] for i in range(len(r["losses"]))]
    lines = [[names[row["rival"]], *row["losses"]] for row in curves]
    return table(["Mean loss up to step", *map(str, ends)], lines)


def scaling_table(rows: Sequence[Row]) -> str:
    kernels: dict[str, Case] = defaultdict(dict)
    for row in rows:
        if row["op"] == "scaling" and "ratios" in row:
            kernels[row["input"]][row["rival"]] = row
    lines = [
        [name, *(with_spread(case, other) for other in ("one thread", "ten times"))]
        for name, case in kernels.items()
    ]
    return table(["Kernel, on 8 crops of 512 px", "On one thread", "Ten times the work"], lines)


def application_table(rows: Sequence[Row]) -> str:
    lines = [
        [
            f"{row['op']}: {row['input']}",
            figure(row["items"] / row["seconds"]),
            figure(1e3 * row["seconds"] / row["items"]),
            f"{row['network_share']:.0%}" if "network_share" in row else "",
        ]
        for row in rows
        if row["op"] in ("loader", "predict") and "seconds" in row
    ]
    return table(["", "Images/s", "ms each", "Share in the network"], lines)


def sweep_table(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        if row["op"] == "sweep":
            plans = sorted(row["plans"].items(), key=lambda item: item[1])
            lines.append([row["input"], "; ".join(f"{n}: {figure(1e3 * s)}" for n, s in plans)])
    return table(["Problem", "Plans and ms, fastest first"], lines)


def for_the_terminal(rows: Sequence[Row]) -> str:
    """A run's ratios, a line for each op and shape."""
    titles = {"step": "Training step", "inference": "Inference", **OPS}
    parts = []
    for op, title in titles.items():
        if not (chosen := cases(rows, op)):
            continue
        rivals = [name for name in NAMES if any(against(case, name) for case in chosen)]
        rivals = [name for name in rivals if name != "checkpointing"]
        lines = [[title, "Ours, ms", *(NAMES[name] for name in rivals), "Best rival"]]
        for case in chosen:
            ours = case["fused"]
            label = f"  {_label(ours)}" + ", forward" * (ours.get("passes") == "forward")
            ratios = [with_spread(case, name) for name in rivals]
            lines.append(
                [label, _milliseconds(ours), *ratios, times(speed_up(case)) or "incomplete"]
            )
        widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
        parts += ["".join(map(str.ljust, line, widths)).rstrip() for line in lines] + [""]
    parts += [text + "\n" for text in (share_table(rows), shipped_table(rows)) if text]
    if "incomplete" in "".join(parts):
        parts.append("incomplete: torch.compile was not timed. `--shapes large` includes it.")
    return "\n".join(parts)


def step_counts_table(counts: dict[str, Row]) -> str:
    lines = [
        [
            NAMES.get(name, f"Plan {name}"),
            row["gb"],
            f"{row['launches']:,}",
            f"{row['saved_mib']:,}",
        ]
        for name, row in counts.items()
        if name != "fused"
    ]
    return table(["Build", "GB moved", "Launches", "MiB saved for backward"], lines)


def machine_code_table(rows: Sequence[Row]) -> str:
    """The range over the bf16 builds of each kernel, for each architecture."""
    groups: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in rows:
        if row.get("dtype", "bfloat16") == "bfloat16":
            groups[row["kernel"].partition("<")[0], row["architecture"]].append(row)

    def span(values: Iterable[float | None]) -> str:
        ends = sorted({round(value) for value in values if value is not None})
        return "-".join(map(str, ends[:1] + ends[1:][-1:]))

    lines = [
        [
            f"`{kernel.removesuffix('_kernel')}`, sm_{architecture}",
            *(span(row.get(key) for row in group) for key in ("registers", "stack_bytes")),
            span(row["resident_warps"] for row in group),
            span(100 * row["wide_loads"] / max(row["loads"], 1) for row in group),
            span(row.get("per_element") for row in group),
        ]
        for (kernel, architecture), group in sorted(groups.items())
    ]
    header = ["Kernel", "Registers", "Spilled bytes", "Resident warps", "128-bit loads, %"]
    return table([*header, "Instructions per element"], lines)
