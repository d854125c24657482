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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks import results

PYTEST = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider"]


class Stage(NamedTuple):
    seconds: int  # Its share of the time, or 0 to run beside the stage before it.
    command: Sequence[str]
    environment: tuple[tuple[str, str], ...] = ()


def plan(file: Path, shapes: str) -> dict[str, Stage]:
    """The whole step is timed first. Stages that time nothing run side by side."""
    short = shapes != "full"
    whole_step = "test_whole_step and (fused or compiled)" * short
    ops = ["benchmarks", "-k", "not test_step.py and not sweep and not test_predict and not loader"]

    def benchmark(*arguments: str) -> list[str]:
        return [*PYTEST, *arguments, f"--shapes={shapes}", f"--results={file}"]

    def sanitize(tool: str) -> list[str]:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        tests = [*PYTEST, "tests/ops", "-m", "sanitize", "-k", "not cpu"]
        return [program, f"--tool={tool}", "--error-exitcode=1", *tests]

    workers = f"-n{min(max((os.cpu_count() or 1) // 3, 1), 6)}"
    compiling = f"({whole_step or 'test_step.py'}) or (compiled and not test_step.py)"
    install = [sys.executable, "-m", "pip", "install", "-e", "."]
    install += ["--no-build-isolation", "--no-deps", "--ignore-requires-python"]
    slow = [f"--ignore=tests/ops/test_{name}.py" for name in ("machine_code", "sanitizers")]
    # A 7 x 7 attention kernel takes most of a minute to compile.
    testing = (("OMP_NUM_THREADS", "1"), ("HMSTUNET_TEST_LARGEST_WINDOW", "5" if short else "7"))
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)  # Or a tensor's neighbours hide overruns.
    return {
        "build": Stage(50, install, _this_card_only()),
        "compile": Stage(230, benchmark("benchmarks", "-k", compiling, "--compile-only", workers)),
        "tests": Stage(0, [*PYTEST, workers, "tests/ops", *slow, "-k", "not cpu"], testing),
        "step": Stage(110, benchmark("benchmarks/test_step.py", "-k", whole_step)),
        "memcheck": Stage(45, sanitize("memcheck"), uncached),
        "racecheck": Stage(0, sanitize("racecheck"), uncached),
        "ops": Stage(60, benchmark(*ops)),
        "sweep": Stage(40, benchmark("benchmarks/test_sweep.py")),
    }


def _this_card_only() -> tuple[tuple[str, str], ...]:
    """Building for one architecture takes a fraction of the time."""
    status, text = subprocess.getstatusoutput(
        "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
    )
    return () if status else (("TORCH_CUDA_ARCH_LIST", ";".join(sorted(set(text.split())))),)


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
    """Build, test, time the whole step, sanitize, time the ops and race their plans."""
    file = out.resolve() / "results.jsonl"
    available = plan(file, "full" if full else shapes)
    if unknown := set(stages or ()) - set(available):
        raise typer.BadParameter(f"no stage {min(unknown)!r}; choose from {', '.join(available)}")
    out.mkdir(parents=True, exist_ok=True)
    outcomes: list[str] = []
    shares = sum(stage.seconds for stage in available.values())
    deadline = time.monotonic() + shares

    def run(name: str, allowed: float | None) -> None:
        log, start = out / f"{name}.log", time.monotonic()
        outcome = run_stage(available[name], allowed, log)
        seconds = time.monotonic() - start
        ending = log.read_text(errors="replace").splitlines()[-1 if outcome == "passed" else -60 :]
        row = {"stage": name, "outcome": outcome, "seconds": round(seconds), "log": ending}
        results.append(file, row)
        print(f"{name:<10}{seconds:5.0f} s  {outcome}", flush=True)
        outcomes.append(outcome)

    groups: list[list[str]] = []
    for name in dict.fromkeys(stages or available):
        if stages or available[name].seconds:
            groups.append([])
        groups[-1].append(name)
    for group in groups:
        # A group gets its share of what is left. The build may overrun: the rest need it.
        share, allowed = available[group[0]].seconds, None
        if not (full or stages):
            allowed = (deadline - time.monotonic()) * (1 if group == ["build"] else share / shares)
        with ThreadPoolExecutor() as pool:
            list(pool.map(run, group, [allowed] * len(group)))
        shares -= share
    print(f"Results: {file}")
    raise typer.Exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    typer.run(main)
