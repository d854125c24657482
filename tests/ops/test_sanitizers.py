"""The C++ and CUDA source under sanitizers, and every build of the CPU kernels."""

import os
import subprocess
import sys

import pytest

from tests.support import emulator
from tests.support.targets import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="on a GPU, compute-sanitizer does this job")

CUDA_TESTS = [
    "tests/ops/test_dynamic_conv.py::test_several_tiles",
    "tests/ops/test_dynamic_conv.py::test_accuracy_on_drawn_cases",
    "tests/ops/test_sinkhorn.py::test_more_points_than_shared_memory_holds",
    "tests/ops/test_sinkhorn.py::test_gpu_stays_in_bounds_whatever_the_values",
    "tests/ops/test_sinkhorn.py::test_a_map_wider_than_a_block",
]
CPU_TESTS = [f"tests/ops/test_{op}.py" for op in ("attention", "sinkhorn", "depthwise")]
CPU_TESTS += ["-k", "cpu or vector_width"]


def run_tests(arguments, environment):
    """The exit code and output of pytest in another process."""
    # Old sanitizer runtimes cannot cope with a wide range of randomised addresses.
    command = ["setarch", "-R", sys.executable, "-m", "pytest", "-qsx", "-pno:cacheprovider"]
    environment = {"HMSTUNET_TEST_EXAMPLES": "10"} | environment
    options = {"cwd": emulator.ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run([*command, *arguments], env=environment, text=True, **options)
    return result.returncode, result.stdout


def assert_passes(arguments, environment):
    code, output = run_tests(arguments, environment)
    assert code == 0 and " passed" in output, output[-5000:]


@pytest.mark.parametrize("tests", [CUDA_TESTS, CPU_TESTS], ids=["cuda", "cpu"])
def test_clean_under_asan_and_ubsan(tests):
    assert_passes(tests, emulator.environment("address"))


def test_cuda_is_clean_under_tsan():
    assert_passes([*CUDA_TESTS, "-k", "not cpu"], emulator.environment("thread"))


@pytest.mark.parametrize("instructions", ["default", "avx2"])
def test_cpu_kernels_on_narrower_vectors(instructions):
    assert_passes(CPU_TESTS, {**os.environ, "ATEN_CPU_CAPABILITY": instructions})
