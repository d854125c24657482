"""`hmstunet doctor`: versions, and each op's plans checked and raced on this device."""

import json
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from hmstunet_kernels import OpStatus, op_status
from hmstunet_kernels.declaration import REFERENCE, Images, Problem, dtype_name
from hmstunet_kernels.machine import describe, versions
from hmstunet_kernels.ops import OPS
from hmstunet_kernels.timing import interleaved
from hmstunet_kernels.tuning import cache
from hmstunet_kernels.tuning.contest import hold_contest
from hmstunet_kernels.tuning.results import Choice
from hmstunet_kernels.tuning.sample import Sample

DTYPES = (torch.float32, torch.bfloat16)
_IMAGES = Images(2, 256, 256)


def _problem(name: str, dtype: torch.dtype, device: torch.device) -> Problem:
    """An op at the default model's finest map."""
    return Problem(OPS[name], OPS[name].in_model(_IMAGES)[0], dtype, device)


def time_ops(device: torch.device) -> dict[str, tuple[list[float], list[float]]]:
    """The rounds' seconds, fused and as the reference, of each op that `device` fuses."""
    times = {}
    for status in op_status(device):
        if status.backend == "fused":
            sample = Sample(_problem(status.op, torch.float32, device))
            calls = {plan: sample.timed_call(plan) for plan in (status.plan, REFERENCE)}
            rounds = interleaved(calls, device, seconds=0.2)
            times[status.op] = rounds[status.plan], rounds[REFERENCE]
    return times


def examine(device: torch.device) -> list[dict[str, Any]]:
    """A report for each op, with an entry for each dtype."""
    statuses = op_status(device)
    keys = [(status.op, dtype) for status in statuses if status.can_fuse for dtype in DTYPES]
    found = hold_contest([_problem(name, dtype, device) for name, dtype in keys])
    choices = dict(zip(keys, found, strict=True))
    reports = []
    for status in statuses:
        outcomes = {
            dtype_name(dtype): _outcome(status, choices.get((status.op, dtype))) for dtype in DTYPES
        }
        ok = all(outcome["ok"] for outcome in outcomes.values())
        summary = {"op": status.op, "backend": status.backend, "reason": status.reason, "ok": ok}
        reports.append(summary | outcomes)
    return reports


def _outcome(status: OpStatus, choice: Choice | None) -> dict[str, Any]:
    if choice is None:
        # A kernel that this hardware should have, and cannot run, is a fault of the install.
        return {"ok": not status.has_kernel, "plan": REFERENCE, "reason": status.reason}
    winner = choice.ranking[0]
    return {
        "ok": not choice.dropped and choice.default.error is not None,
        "plan": winner.plan,
        "reason": choice.reason,
        "error": winner.error,
        "seconds": {trial.plan: trial.seconds for trial in choice.trials if trial.times},
    }


def run(device: torch.device, as_json: bool) -> int:
    """Print the report. The exit code is 1 if a kernel of this device is missing or wrong."""
    ops, tuned = examine(device), cache.load_all(device)
    if as_json:
        stored = [{"problem": c.problem, "plan": c.plan, "reason": c.reason} for c in tuned]
        report = {"versions": versions(), "device": describe(device), "ops": ops, "tuned": stored}
        print(json.dumps(report))
    else:
        _print_report(device, ops, tuned)
    return 0 if all(op["ok"] for op in ops) else 1


def _print_report(device: torch.device, ops: list[dict[str, Any]], tuned: list[Choice]) -> None:
    console = Console(highlight=False)
    console.print(", ".join(f"{name} {version}" for name, version in versions().items() if version))
    console.print(f"Device: {describe(device)}")
    table = Table("Op", "dtype", "Winner", "Error", "Time", "vs reference")
    notes = []  # Outside the table, so that a command in a reason can be copied.
    for op in ops:
        for dtype in map(dtype_name, DTYPES):
            outcome, cells = op[dtype], []
            if seconds := outcome.get("seconds", {}).get(outcome["plan"]):
                speed_up = outcome["seconds"].get(REFERENCE, float("nan")) / seconds
                cells = [f"{outcome['error']:.0e}", f"{seconds * 1e3:.2f} ms", f"{speed_up:.1f}x"]
            if not outcome["ok"] or "seconds" not in outcome:
                notes.append(f"{op['op']}: {outcome['reason']}")
            elif len(outcome["seconds"]) > 2:
                notes.append(f"{op['op']}, {dtype}: {outcome['plan']} is {outcome['reason']}")
            table.add_row(
                op["op"], dtype, outcome["plan"] if outcome["ok"] else "[red]FAILED", *cells
            )
    console.print(table)
    if tuned:
        notes.append("What `tune` has chosen on this device:")
        notes += [f"  {choice.problem}: {choice.plan} ({choice.reason})" for choice in tuned]
    for note in dict.fromkeys(notes):
        console.print(escape(note), soft_wrap=True)
