"""The harness can fail: each fault, planted in a copy of the real source, fails the real tests."""

import os
import shutil

import pytest

from harness import emulator
from tests.support.targets import HAS_GPU

from .test_sanitizers import run_tests

pytestmark = pytest.mark.skipif(HAS_GPU, reason="tests the harness that stands in for a GPU")


def plant(source, target, right, wrong):
    text = source.read_text()
    assert text.count(right) == 1, f"{source} has changed; plant this fault afresh"
    target.write_text(text.replace(right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong", "test", "symptom"),
    [
        pytest.param(
            "C.TAPS - 1 - t, C)",
            "t, C)",
            "test_attention.py::test_golden[gpu-fused]",
            "not close",
            id="a wrong tap",
        ),
        pytest.param(
            ".to(tl.uint32) < height",
            ".to(tl.uint32) <= height",
            "test_attention.py::test_golden[gpu-fused]",
            "out-of-bounds load",
            id="an out-of-bounds load",
        ),
        pytest.param(
            "(place.pixel * (PITCH // UNIT)",
            "(place.pixel.to(tl.int32) * PITCH // UNIT",
            "test_large.py::test_attention_past_2_to_the_31_elements[gpu]",
            "out-of-bounds load",
            id="a 32-bit offset",
        ),
        pytest.param(
            "tl.store(access.pointers, x,",
            "tl.store(access.pointers, 1.02 * x,",
            "test_attention.py::test_the_models_layout[gpu]",
            "off by a factor of 1.02",
            id="2% too large in bf16",
        ),
    ],
)
def test_in_triton(tmp_path, right, wrong, test, symptom):
    package = tmp_path / "hmstunet_kernels"
    shutil.copytree(emulator.ROOT / "kernels" / package.name, package)
    plant(*[package / "attention" / "tiles.py"] * 2, right, wrong)
    code, output = run_tests([f"tests/ops/{test}"], {**os.environ, "PYTHONPATH": str(tmp_path)})
    assert code == 1 and symptom in output, output[-5000:]


@pytest.mark.parametrize(
    ("right", "wrong", "sanitizer", "symptom"),
    [
        pytest.param(
            "__syncthreads();  // u is complete.",
            "",
            "thread",
            "ThreadSanitizer: data race",
            id="a missing barrier",
        ),
        pytest.param(
            "if (i >= s.p.capacity) return;",
            "if (i > s.p.capacity) return;",
            "address",
            "AddressSanitizer: heap-buffer-overflow",
            id="an out-of-bounds load",
        ),
    ],
)
def test_in_cuda(tmp_path, right, wrong, sanitizer, symptom):
    copy = tmp_path / "sinkhorn/gpu.cu"
    copy.parent.mkdir()
    plant(emulator.ROOT / "csrc/sinkhorn/gpu.cu", copy, right, wrong)
    test = "tests/ops/test_sinkhorn.py::test_accuracy_on_drawn_cases[gpu-one_block]"
    code, output = run_tests([test], emulator.environment(sanitizer, copy))
    assert code != 0 and symptom in output, output[-5000:]
