import json
import sys
from types import SimpleNamespace

import pytest
import typer

from benchmarks import qualify
from benchmarks.qualify import Stage


def test_the_stages_fit_in_nine_minutes(tmp_path):
    assert sum(stage.seconds for stage in qualify.plan(tmp_path, "large").values()) < 9 * 60


def test_a_fault_in_one_stage_loses_no_other(tmp_path, monkeypatch):
    def python(code, seconds):
        return Stage(seconds, [sys.executable, "-c", code])

    stages = {
        "hangs": python("import time; time.sleep(600)", 1),
        "crashes": python("import os; print('last words'); os.abort()", 60),
        "is missing": Stage(1, ["no-such-program"]),
        "works": python("print('fine')", 60),
    }
    monkeypatch.setattr(qualify, "plan", lambda *_: stages)
    with pytest.raises(typer.Exit) as stop:
        qualify.main(out=tmp_path)
    assert stop.value.exit_code == 1
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [(row["outcome"], row["log"]) for row in rows] == [
        ("ran out of time", []),
        ("failed", ["last words"]),
        ("not run: no-such-program is not installed", []),
        ("passed", ["fine"]),
    ]


def test_a_slow_build_takes_its_time_from_the_later_stages(tmp_path, monkeypatch):
    now, limits = [0.0], []

    def run_stage(stage, seconds, log):
        limits.append(seconds)
        now[0] += min(seconds, 200)
        log.touch()
        return "passed"

    stages = {"build": Stage(100, []), "tests": Stage(100, []), "ops": Stage(300, [])}
    monkeypatch.setattr(qualify, "plan", lambda *_: stages)
    monkeypatch.setattr(qualify, "run_stage", run_stage)
    monkeypatch.setattr(qualify, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with pytest.raises(typer.Exit):
        qualify.main(out=tmp_path)
    assert limits == [500, 75, 225]
