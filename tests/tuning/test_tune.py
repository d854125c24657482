import json
import subprocess
import sys

import pytest
import torch

from hmstunet_kernels import BackendUnavailableError, Tuning, choices, machine, tune
from hmstunet_kernels.tuning import contest
from hmstunet_kernels.tuning.results import Choice, Trial
from tests.manual import ROOT
from tests.toys import TINY_FLAGS
from tests.training.runs import record
from tests.tuning import toy_op
from tests.tuning.toy_op import declare, plan_taken


def tuned(op, **options):
    return tune(lambda: plan_taken(op), **options)


@pytest.fixture
def contests(monkeypatch):
    """How many problems each contest has had."""
    sizes, real = [], contest.hold_contest

    def counting(problems, seconds):
        sizes.append(len(problems))
        return real(problems, seconds)

    monkeypatch.setattr("hmstunet_kernels.tuning.tune.hold_contest", counting)
    return sizes


def test_the_fastest_right_plan_wins_and_only_at_its_shape():
    op = declare("slow", "wrong_gradient", "crashes", "raises", "too_large", "fast")
    toy_op.ran.clear()
    with pytest.warns(RuntimeWarning) as caught:
        [choice] = tuned(op).choices
    assert toy_op.ran == ["reference"], "a plan ran in this process before it was checked"
    faults = {trial.plan: trial.fault for trial in choice.dropped}
    assert len(caught) == len(faults) == 3
    assert "result 1 is off" in faults["wrong_gradient"]
    assert "SIGSEGV" in faults["crashes"] and "illegal memory access" in faults["raises"]
    assert (
        "x as fast as the default, slow" in choice.reason
        and "too_large was skipped" in choice.reason
    )
    assert (plan_taken(op, 8), plan_taken(op, 9)) == ("fast", "slow")


def test_a_default_that_hangs_is_dropped_at_every_shape(monkeypatch):
    monkeypatch.setattr(contest, "PATIENCE", 2)
    op = declare("hangs")
    with pytest.warns(RuntimeWarning, match="plan hangs is dropped: it hung"):
        tuned(op)
    assert (plan_taken(op, 8), plan_taken(op, 9)) == ("reference", "reference")
    with pytest.raises(BackendUnavailableError, match="failed `tune`'s check"):
        plan_taken(op, backend="fused")


@pytest.mark.parametrize(("seconds", "winner"), [(0.97, "default"), (0.94, "other")])
def test_a_plan_must_win_by_five_percent(seconds, winner):
    trials = Trial("default", 0, (1, 1, 9)), Trial("other", 0, (seconds, seconds, 0.1))
    assert Choice("", trials).plan == winner


def test_with_no_time_the_default_is_still_checked_and_nothing_is_cached(contests):
    op = declare("slow", "fast")
    for _ in range(2):
        [choice] = tuned(op, seconds=0).choices
        assert choice.plan == "slow" and choice.default.error == 0
    assert contests == [1, 1]


def test_the_cache_answers_until_it_is_damaged_or_the_card_changes(contests, monkeypatch):
    op = declare("slow")
    first = tuned(op)
    choices.forget()
    assert tuned(op) == first and contests == [1, 0]
    assert (plan_taken(op), plan_taken(op, backend="fused")) == ("reference", "slow")

    [file] = machine.default_cache_dir().rglob("*.json")
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("hmstunet_kernels.tuning.tune.hold_contest", lambda *_: first.choices)
        for damaged in (b"", whole[:50], b"[]", b"\xff", whole.replace(b'"times"', b'"tines"')):
            file.write_bytes(damaged)
            assert tuned(op) == first and file.read_bytes() == whole

    file.unlink()
    stored = Tuning.from_json(json.loads(json.dumps(first.as_json())))
    assert tuned(op, keep=stored) == first and contests == [1, 0, 0]
    monkeypatch.setattr(machine, "describe", lambda device: "another card")
    assert tuned(op, keep=stored).card == "another card" and contests == [1, 0, 0, 1]


def test_a_graph_compiled_for_one_shape_takes_its_choice(monkeypatch):
    from hmstunet_kernels import depthwise_conv_norm

    inputs = [torch.ones(1, 4, 4, 8), torch.ones(8, 1, 3, 3), *torch.ones(3, 8)]

    def reference_wins(problems, seconds):
        return [Choice(str(problems[0]), (Trial("simd", 0, (2,)), Trial("reference", 0, (1,))))]

    def uses_the_kernel():
        graphs = []
        torch.compiler.reset()
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        torch.compile(depthwise_conv_norm, **options)(*inputs)
        return "hmstunet" in graphs[0].print_readable(print_output=False).replace("hmstunet_k", "")

    monkeypatch.setattr("hmstunet_kernels.tuning.tune.hold_contest", reference_wins)
    assert uses_the_kernel()
    tune(lambda: depthwise_conv_norm(*inputs))
    assert not uses_the_kernel()


TWO_RANKS = """
import sys, torch.distributed as dist
from hmstunet_kernels import tune
from tests.tuning import toy_op
dist.init_process_group("gloo")
if dist.get_rank():
    sys.modules["hmstunet_kernels.tuning.tune"].hold_contest = None
op = toy_op.declare("slow", "fast")
tune(lambda: toy_op.plan_taken(op))
assert toy_op.plan_taken(op) == "fast"
dist.destroy_process_group()
"""


def test_rank_0_chooses_for_all():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", TWO_RANKS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_a_run_keeps_its_choices_on_the_same_card_only(
    cli, crowds, tmp_path, contests, monkeypatch
):
    def train(steps):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{steps}"))
        flags = ["--tune", "--resume", "--max-steps", steps, "--out", tmp_path / "run"]
        cli("train", crowds, *TINY_FLAGS, *flags).succeeded()
        return record(tmp_path / "run")["tuning"]

    first = train(1)
    assert {"attention", "sinkhorn"} <= {c["problem"].partition("(")[0] for c in first["choices"]}
    assert train(2) == first
    monkeypatch.setattr(machine, "describe", lambda device: "another card")
    assert train(3)["card"] == "another card"
    assert contests == [len(first["choices"]), 0, len(first["choices"])]
