import json

import pytest
import torch

from hmstunet import doctor
from hmstunet_kernels import backend
from hmstunet_kernels.attention import cpu


@pytest.fixture
def report(capsys):
    def run():
        code = doctor.run(torch.device("cpu"), as_json=True)
        return code, {op["op"]: op for op in json.loads(capsys.readouterr().out)["ops"]}

    return run


def test_a_sound_install(report):
    code, ops = report()
    assert code == 0
    assert [op["backend"] for op in ops.values()] == ["fused", "reference", "fused", "fused"]
    assert ops["attention"]["error"] < 1e-5 and ops["attention"]["fused_seconds"] > 0
    assert ops["aggregation"]["reason"] == "it has no cpu kernel"


def test_a_wrong_kernel(report, monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda q, k, v, out, window: out.fill_(torch.nan))
    code, ops = report()
    assert code == 1 and not ops["attention"]["ok"] and ops["sinkhorn"]["ok"]


def test_a_missing_extension_prints_the_command_that_rebuilds(monkeypatch, capsys):
    def missing():
        raise ImportError("no module")

    monkeypatch.setattr("hmstunet_kernels.native.extension", missing)
    monkeypatch.setattr(backend, "toolchain_problem", backend.toolchain_problem.__wrapped__)
    assert doctor.run(torch.device("cpu"), as_json=False) == 1
    assert "pip install --force-reinstall" in capsys.readouterr().out
