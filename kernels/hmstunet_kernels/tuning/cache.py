"""Choices on disk: a file for each problem, in a folder for each card and set of versions."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path

import torch

from .. import machine
from ..declaration import Problem
from .results import Choice


def load(problem: Problem) -> Choice | None:
    choice = _read(_path(problem))
    return choice if choice and choice.problem == str(problem) else None


def load_all(device: torch.device) -> list[Choice]:
    found = filter(None, map(_read, _folder(device).glob("*.json")))
    return sorted(found, key=lambda choice: choice.problem)


def store(problem: Problem, choice: Choice) -> None:
    """Atomically. Where the cache cannot be written, the next run tunes again."""
    path = _path(problem)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(choice.as_json()), encoding="utf-8")
        partial.replace(path)


def _read(path: Path) -> Choice | None:
    """A damaged file is as good as none."""
    try:
        return Choice.from_json(json.loads(path.read_bytes()))
    except (OSError, KeyError, TypeError, ValueError):
        return None


def _path(problem: Problem) -> Path:
    workload = problem.op.workload and problem.inputs and problem.op.workload(problem.inputs)
    return _folder(problem.device) / f"{_digest(f'{problem} {workload}'.encode())}.json"


def _folder(device: torch.device) -> Path:
    cudnn = torch.backends.cudnn.version() if device.type == "cuda" else None
    setting = (machine.describe(device), machine.versions(), cudnn, _our_code())
    return machine.default_cache_dir() / "tuning" / _digest(repr(setting).encode())


@functools.cache
def _our_code() -> str:
    """An editable install changes its kernels without changing its version."""
    package = Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), *package.glob("_native*")])
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=10).hexdigest()
