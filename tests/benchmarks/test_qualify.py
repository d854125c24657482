import json
import sys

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
