"""`tune`: from a user's step to the plans that it runs."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .. import choices, machine
from ..declaration import Problem
from . import cache
from .contest import BUDGET, hold_contest
from .results import Choice, Tuning


def tune(
    step: Callable[[], object], *, keep: Tuning | None = None, seconds: float = BUDGET
) -> Tuning:
    """Let the device choose each op's plan for the shapes that `step` uses.

    `step` runs once, eagerly and on the ops' references. Then, in child processes, each plan is
    checked against the reference, and the right ones are raced. One that is wrong or crashes is
    dropped for every shape, with a warning. The choices are cached on disk, and hold in this
    process from now on, so call this before `torch.compile` or a CUDA graph records the model.
    Under `torch.distributed` every rank must call it, and rank 0 chooses for all.

    Args:
        step: Runs the model as training will, under the same autocast. It takes no arguments.
        keep: An earlier result. If it is from the same card, its choices stand.
        seconds: The time to spend on shapes that are not in the cache.

    Returns:
        What was chosen, and why.
    """
    with choices.recording() as recorded:
        step()
    problems = list(recorded.values())
    devices = {problem.device for problem in problems}
    if len(devices) > 1:
        raise ValueError(f"step must run its ops on one device, got {sorted(map(str, devices))}")
    card = machine.describe(devices.pop() if devices else torch.device("cpu"))

    distributed = dist.is_available() and dist.is_initialized()
    shared = [Tuning(card, [])]
    if not distributed or dist.get_rank() == 0:
        kept = keep.choices if keep and keep.card == card else ()
        shared = [Tuning(card, _decide(problems, kept, seconds))]
    if distributed:
        dist.broadcast_object_list(shared)
    for choice in shared[0].choices:
        if problem := recorded.get(choice.problem):
            ranking, dropped = ([t.plan for t in ts] for ts in (choice.ranking, choice.dropped))
            choices.adopt(problem, ranking, dropped)
        _warn_of(choice)
    return shared[0]


def _decide(problems: Sequence[Problem], kept: Sequence[Choice], seconds: float) -> list[Choice]:
    earlier = {choice.problem: choice for choice in kept}
    known = {problem: earlier.get(str(problem)) or cache.load(problem) for problem in problems}
    new = [problem for problem, choice in known.items() if choice is None]
    for problem, choice in zip(new, hold_contest(new, seconds), strict=True):
        known[problem] = choice
        if not any(trial.skipped for trial in choice.trials):  # Or the next run finishes the job.
            cache.store(problem, choice)
    return [choice for choice in known.values() if choice]


def _warn_of(choice: Choice) -> None:
    notes = [f"plan {trial.plan} is dropped: {trial.fault}" for trial in choice.dropped]
    if choice.default.error is None:
        notes.append(f"plan {choice.default.plan} could not be checked: {choice.default.skipped}")
    for note in notes:
        warnings.warn(f"hmstunet_kernels: {choice.problem}: {note}", RuntimeWarning, stacklevel=3)
