"""The plans that `tune` has chosen in this process. A choice changes speed, and never meaning."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .declaration import REFERENCE, Problem

type Key = tuple[str, torch.device, torch.dtype, tuple[Any, ...] | None, bool]

_rankings: dict[Key, Sequence[str]] = {}
_dropped: dict[tuple[str, torch.device], set[str]] = {}
_forced: dict[str, str] = {}
_recordings: list[dict[str, Problem]] = []


def adopt(problem: Problem, ranking: Sequence[str], dropped: Sequence[str]) -> None:
    """A plan that was wrong at one shape is trusted at no other."""
    name, device = problem.op.name, problem.device
    _rankings[name, device, problem.dtype, tuple(problem.shape), problem.backward] = ranking
    _dropped.setdefault((name, device), set()).update(set(dropped) - {REFERENCE})


def forget() -> None:
    _rankings.clear()
    _dropped.clear()


@torch.compiler.assume_constant_result
def best(key: Key, plans: tuple[str, ...], kernels_only: bool) -> str | None:
    """The first of `plans` in the order of choice that has not been dropped, if there is one."""
    name, device = key[:2]
    if name in _forced:
        return _forced[name]
    dropped = _dropped.get((name, device), ())
    for plan in (*_rankings.get(key, ()), *plans):
        if plan in plans and plan not in dropped and not (kernels_only and plan == REFERENCE):
            return plan
    return None


def winners(name: str, device: torch.device) -> set[str]:
    """The plans that an op has been given for any shape."""
    chosen = {ranking[0] for key, ranking in _rankings.items() if key[:2] == (name, device)}
    return chosen - _dropped.get((name, device), set())


@contextlib.contextmanager
def forcing(name: str, plan: str) -> Iterator[None]:
    """Run one plan of an op at every shape, in order to check it or time it."""
    before = dict(_forced)
    _forced[name] = plan
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Problem]]:
    """Collect each kind of call. No kernel has been checked yet, so the references run."""
    _recordings.append({})
    try:
        with torch.compiler.set_stance("force_eager"):
            yield _recordings[-1]
    finally:
        _recordings.pop()


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and bool(_recordings)


def record(problem: Problem) -> None:
    _recordings[-1].setdefault(str(problem), problem)


def run_reference(
    reference: Callable[..., Tensor], *inputs: Tensor | None, checkpointing: bool = False
) -> Tensor:
    """While recording, a reference saves only its inputs, as the step may not fit otherwise."""
    if (checkpointing or is_recording()) and torch.is_grad_enabled():
        return checkpoint(reference, *inputs, use_reentrant=False)
    return reference(*inputs)
