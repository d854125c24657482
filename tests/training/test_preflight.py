import copy

import pytest
import torch

from hmstunet.errors import TrainingError
from hmstunet.model import HMSTUNet
from hmstunet.training import preflight
from hmstunet_kernels.attention import cpu
from tests.toys import tiny_model

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
def test_the_fused_kernels_pass_and_the_model_is_untouched(device):
    model = tiny_model(msvit_strides=(8, 32), mdca_kernel_size=3).to(device)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    preflight.check_against_reference(model, "auto", bf16=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("factor", [0, 1.02])
def test_a_kernel_that_is_wrong_only_in_bf16_stops_training(monkeypatch, factor):
    right = cpu.forward

    def wrong(q, k, v, out, window):
        right(q, k, v, out, window)
        out *= factor if out.dtype == torch.bfloat16 else 1

    monkeypatch.setattr(cpu, "forward", wrong)
    preflight.check_against_reference(tiny_model(), "auto", bf16=False)
    with pytest.raises(TrainingError, match=r"attention\(.*bfloat16.*result 0 is off"):
        preflight.check_against_reference(tiny_model(), "auto", bf16=True)


def wrong_backward(_module, _inputs, output):
    output.register_hook(lambda grad: 1.2 * grad)


def failed_launch(_module, _inputs, _output):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("fault", "message"), [(wrong_backward, "off by"), (failed_launch, "no kernel image")]
)
def test_a_faulty_kernel_stops_training(monkeypatch, fault, message):
    def build(backend, **config):
        model = HMSTUNet(**config, backend=backend)
        if backend != "reference":
            model.stages[2].branches["msvit"].register_forward_hook(fault)
        return model

    monkeypatch.setattr(preflight, "HMSTUNet", build)
    model = tiny_model()
    torch.nn.init.constant_(model.head.out.bias, -9)  # as a trained model is on random pixels
    with pytest.raises(TrainingError, match=f"{message}.*--backend reference"):
        preflight.check_against_reference(model, "auto", bf16=False)
