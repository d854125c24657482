"""Checks and races every plan of some problems, in child processes."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..declaration import REFERENCE, Problem
from . import child
from .results import Choice, Trial

BUDGET = 120.0
"""Seconds for a whole contest. Default plans are checked even if that takes longer."""
PATIENCE = 90.0
_CHECKING_SHARE = 0.7
_BYTES_PER_CHILD = 8 << 30
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|MemoryError|DefaultCPUAllocator|SIGKILL")

type Job = tuple[int, str]


def hold_contest(problems: Sequence[Problem], budget: float = BUDGET) -> list[Choice]:
    """A choice for each problem. All are on one device."""
    if not problems:
        return []
    start, device = time.time(), problems[0].device
    plans = [problem.op.plans(device.type) for problem in problems]
    trials = {(index, plan): Trial(plan) for index, own in enumerate(plans) for plan in own}
    defaults_first = sorted(trials, key=lambda job: job[1] != plans[job[0]][0])

    def run(phase: Any, jobs: list[Job], deadline: float) -> None:
        order = child.Order(phase, problems, jobs, deadline, PATIENCE, torch.get_num_threads())
        _see_through(order, trials)

    # Most of a check is compiling, so several children share the checks. The race needs quiet.
    workers, deadline = _workers(device), start + _CHECKING_SHARE * budget
    shares = [[job for job in defaults_first if job[0] % workers == i] for i in range(workers)]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda jobs: run("check", jobs, deadline), shares))
    right = [job for job, trial in trials.items() if trial.error is not None]
    run("race", right, max(start + budget, time.time() + (1 - _CHECKING_SHARE) * budget))
    return [
        Choice(str(problem), tuple(trials[index, plan] for plan in plans[index]))
        for index, problem in enumerate(problems)
    ]


def _workers(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
    return max(min((os.cpu_count() or 1) // 2, free // _BYTES_PER_CHILD, 8), 1)


def _see_through(order: child.Order, trials: dict[Job, Trial]) -> None:
    """Start children until every job has its result in `trials`."""
    pending = list(order.jobs)

    def settle(job: Job, **fields: Any) -> None:
        trials[job] = dataclasses.replace(trials[job], **fields)
        pending.remove(job)

    while pending:
        lines, cause = _run_child(dataclasses.replace(order, jobs=pending))
        for line in lines:
            if fields := line["fields"]:
                times = {"times": tuple(fields["times"])} if "times" in fields else {}
                settle((line["index"], line["plan"]), **fields | times)
        if not pending:
            break
        if not lines or lines[-1]["fields"]:
            raise RuntimeError(f"the process that checks the kernels failed: {cause}")
        index, plan = lines[-1]["index"], lines[-1]["plan"]
        if plan == REFERENCE:  # Without its yardstick, nothing can be said of this problem.
            for job in [job for job in pending if job[0] == index]:
                settle(job, skipped=f"the reference failed: {cause}")
        elif _OUT_OF_MEMORY.search(cause):
            settle((index, plan), skipped=cause)
        else:
            settle((index, plan), fault=cause)


def _run_child(order: child.Order) -> tuple[list[dict[str, Any]], str]:
    """The child's log, and what ended it."""
    with tempfile.TemporaryDirectory() as folder:
        order_file, log = Path(folder, "order.pt"), Path(folder, "log.jsonl")
        torch.save(order, order_file)
        log.touch()
        result = subprocess.run(
            [
                sys.executable,
                "-P",
                "-c",
                f"import {child.__name__} as c; c.main()",
                order_file,
                log,
            ],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            text=True,
            errors="replace",
        )
        lines = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
    if result.returncode < 0:
        return lines, f"it crashed with {signal.Signals(-result.returncode).name}"
    if "Timeout (" in result.stderr:
        return lines, f"it hung for {order.patience:.0f} s"
    errors = re.findall(r"^[\w.]+(?:Error|Exception|Resources)\b.*", result.stderr, re.MULTILINE)
    return lines, errors[-1] if errors else f"it exited with code {result.returncode}"
