"""Reading what a run wrote."""

import json

from tests.toys import TINY_FLAGS

# With `crowds`, three steps to an epoch.
FLAGS = [*TINY_FLAGS, "--max-steps", "8", "--lr", "1e-3", "--warmup-steps", "2", "--val-every", "1"]


def metrics(run):
    """The log, without its timings."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if k != "crops_per_second"} for line in lines]


def record(run):
    return json.loads((run / "run.json").read_text())


def assert_same_run(run, other):
    assert metrics(run) == metrics(other)
    for name in ("best.safetensors", "last.safetensors"):
        assert (run / name).read_bytes() == (other / name).read_bytes(), name
