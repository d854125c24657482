"""The process in which candidates run. Its arguments are the files of an order and of a log.

An illegal access ruins a CUDA context, and a fault in C++ ends the process. So this one writes what
it is about to try to the log, and stops at the first error. The parent reads whom to blame, and
starts another for the rest.
"""

import faulthandler
import functools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ..declaration import REFERENCE, Problem
from ..native import current_device
from ..timing import interleaved
from .sample import Sample

_RACE_SECONDS = 0.3


@dataclass(frozen=True)
class Order:
    """What to do with each job, which is a problem's index and a plan."""

    phase: Literal["check", "race"]
    problems: Sequence[Problem]
    jobs: Sequence[tuple[int, str]]
    deadline: float
    """By `time.time`. After it only default plans are checked, and nothing is raced."""
    patience: float
    """Seconds after which a candidate has hung. Its first call compiles."""
    threads: int


class _Child:
    def __init__(self, order: Order, log: Path) -> None:
        self.order, self.log = order, log
        self.sample = functools.lru_cache(1)(lambda index: Sample(order.problems[index]))

    def say(self, index: int, plan: str, **fields: Any) -> None:
        """A line with no fields says that the plan is about to run."""
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"index": index, "plan": plan, "fields": fields}) + "\n")

    @contextmanager
    def running(self, index: int, plan: str) -> Iterator[None]:
        self.say(index, plan)
        if plan != REFERENCE:
            faulthandler.dump_traceback_later(self.order.patience, exit=True)
        with current_device(device := self.order.problems[index].device):
            yield
            if device.type == "cuda":
                torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()

    def check(self) -> None:
        for index, plan in self.order.jobs:
            problem = self.order.problems[index]
            is_default = plan == problem.op.plans(problem.device.type)[0]
            if time.time() > self.order.deadline and not is_default:
                self.say(index, plan, skipped="the time for tuning ran out")
                continue
            with self.running(index, REFERENCE):
                self.sample(index).check(REFERENCE)
            with self.running(index, plan):
                error, fault = self.sample(index).check(plan)
            self.say(index, plan, **({"fault": fault} if fault else {"error": error}))

    def race(self) -> None:
        for index in dict.fromkeys(index for index, _ in self.order.jobs):
            plans = [plan for other, plan in self.order.jobs if other == index]
            if time.time() > self.order.deadline:
                for plan in plans:
                    self.say(index, plan, skipped="the time for tuning ran out")
                continue
            calls = {}
            for plan in plans:
                with self.running(index, plan):
                    calls[plan] = self.sample(index).timed_call(plan)
                    calls[plan]()
            with self.running(index, REFERENCE):  # No one plan can be blamed here.
                times = interleaved(calls, self.order.problems[index].device, _RACE_SECONDS)
            for plan in plans:
                self.say(index, plan, times=[float(f"{t:.4g}") for t in times[plan]])


def main() -> None:
    order_file, log_file = sys.argv[1:]
    order = torch.load(order_file, weights_only=False)  # The parent has just written it.
    torch.set_num_threads(order.threads)
    getattr(_Child(order, Path(log_file)), order.phase)()
