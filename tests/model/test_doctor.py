import json

import pytest
import torch

from hmstunet import doctor
from hmstunet_kernels import backend
from hmstunet_kernels.ops import OPS
from tests.tuning import toy_op


@pytest.fixture
def report(capsys):
    def run():
        code = doctor.run(torch.device("cpu"), as_json=True)
        return code, {op["op"]: op for op in json.loads(capsys.readouterr().out)["ops"]}

    return run


def test_a_sound_install(report):
    code, ops = report()
    assert code == 0 and list(ops) == list(OPS)
    assert ops["attention"]["float32"]["error"] < 1e-5 < ops["attention"]["bfloat16"]["error"]
    assert ops["attention"]["float32"]["seconds"].keys() == {"simd", "reference"}
    assert ops["gates"]["bfloat16"]["reason"] == "it has no cpu kernel"


def test_a_kernel_that_is_wrong_only_in_bf16(report, monkeypatch):
    for name in list(OPS):
        monkeypatch.delitem(OPS, name)
    monkeypatch.setitem(OPS, "toy", toy_op.declare("zeros_in_bf16"))
    code, ops = report()
    assert code == 1 and ops["toy"]["float32"]["ok"] and not ops["toy"]["bfloat16"]["ok"]


def test_an_old_card_is_not_a_broken_install(report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    on_a_t4 = backend.hardware_problem.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(backend, "hardware_problem", lambda device: on_a_t4)
    code, ops = report()
    assert code == 0 and "this GPU has 7.5" in ops["attention"]["reason"]


def test_a_missing_extension_prints_the_command_that_rebuilds(monkeypatch, capsys):
    def missing():
        raise ImportError("no module")

    monkeypatch.setattr("hmstunet_kernels.native.extension", missing)
    monkeypatch.setattr(backend, "toolchain_problem", backend.toolchain_problem.__wrapped__)
    assert doctor.run(torch.device("cpu"), as_json=False) == 1
    assert "pip install --force-reinstall" in capsys.readouterr().out
