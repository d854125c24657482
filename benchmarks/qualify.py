"""Qualifies a GPU, offline: `python -m benchmarks.qualify`.

Each stage is a process of its own with a time limit, so that one fault doesn't lose the rest. This
module imports no torch, and nothing that the first stage builds.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks import results

PYTEST = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider"]
# Small launches of every GPU kernel, borders and bad values included.
_SANITIZED = [
    "tests/ops/test_launch_settings.py",
    "tests/ops/test_dynamic_conv.py::test_several_tiles",
    "tests/ops/test_sinkhorn.py::test_gpu_stays_in_bounds_whatever_the_values",
]


class Stage(NamedTuple):
    seconds: int  # Its share of the time. They add up to under nine minutes.
    command: Sequence[str]
    environment: tuple[tuple[str, str], ...] = ()


def plan(file: Path, shapes: str) -> dict[str, Stage]:
    def benchmark(*names: str, only: str = "") -> list[str]:
        files = [f"benchmarks/test_{name}.py" for name in names]
        return [*PYTEST, *files, "-k", only, f"--shapes={shapes}", f"--results={file}"]

    def sanitize(tool: str) -> list[str]:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        return [program, f"--tool={tool}", "--error-exitcode=1", *PYTEST, *_SANITIZED]

    workers = f"-n{min(os.cpu_count() or 1, 12)}"  # Compiling each case takes most of the time.
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "-e",
        ".",
    ]
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)  # Or a tensor's neighbours hide overruns.
    slow = [f"--ignore=tests/ops/test_{name}.py" for name in ("machine_code", "sanitizers")]
    short = shapes != "full"
    ops = ("attention", "transport", "dynamic_conv", "depthwise")
    return {
        "build": Stage(60, install),
        "tests": Stage(
            100,
            [*PYTEST, workers, "tests/ops", *slow, "-k", "not cpu"],
            (("OMP_NUM_THREADS", "1"),),
        ),
        "memcheck": Stage(40, sanitize("memcheck"), uncached),
        "racecheck": Stage(30, sanitize("racecheck"), uncached),
        "sweep": Stage(45, benchmark("sweep")),
        "ops": Stage(140, benchmark(*ops, only="not forward" * short)),
        "step": Stage(
            120, benchmark("step", only="test_whole_step and not eager and not reference" * short)
        ),
    }


def run_stage(stage: Stage, seconds: float | None, log: Path) -> str:
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=results.ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(stage.environment),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError:
            return f"not run: {stage.command[0]} is not installed"
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):  # Its compilers and workers too.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(
    stages: Annotated[list[str] | None, typer.Argument(help="Run only these stages.")] = None,
    shapes: Annotated[str, typer.Option(help="quick, large or standard.")] = "large",
    full: Annotated[bool, typer.Option("--full", help="Everything, with no time limit.")] = False,
    out: Annotated[Path, typer.Option(help="For results.jsonl and logs.")] = Path("qualification"),
) -> None:
    """Build, test, sanitize, sweep the launch settings and benchmark."""
    file = out.resolve() / "results.jsonl"
    available = plan(file, "full" if full else shapes)
    if unknown := set(stages or ()) - set(available):
        raise typer.BadParameter(f"no stage {min(unknown)!r}; choose from {', '.join(available)}")
    out.mkdir(parents=True, exist_ok=True)
    outcomes, shares = [], sum(stage.seconds for stage in available.values())
    deadline = time.monotonic() + shares
    for name in dict.fromkeys(stages or available):
        stage, log, start = available[name], out / f"{name}.log", time.monotonic()
        # A stage gets its share of what is left. The build may overrun: the rest need it.
        allowed = (deadline - start) * (1 if name == "build" else stage.seconds / shares)
        outcome = run_stage(stage, None if full or stages else allowed, log)
        seconds = time.monotonic() - start
        shares -= stage.seconds
        ending = log.read_text(errors="replace").splitlines()[-1 if outcome == "passed" else -60 :]
        row = {"stage": name, "outcome": outcome, "seconds": round(seconds), "log": ending}
        results.append(file, row)
        print(f"{name:<10}{seconds:5.0f} s  {outcome}", flush=True)
        outcomes.append(outcome)
    print(f"Results: {file}")
    raise typer.Exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    typer.run(main)
