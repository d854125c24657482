"""The C++ and CUDA source under sanitizers, and every build of the CPU kernels."""

import os
import subprocess
import sys

import pytest

from harness import emulator
from hmstunet_kernels.ops import OPS
from tests.support.targets import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="on a GPU, compute-sanitizer does this job")


def _tests_of(language):
    """The declared plans' tests, and the whole test file, of each op in a language."""
    ops = [op.name for op in OPS.values() if language in (k.language for k in op.kernels.values())]
    files = (f"tests/ops/test_{name}.py" for name in ("plans", *ops))
    return ops, [file for file in files if (emulator.ROOT / file).exists()]


_OPS, _FILES = _tests_of("CUDA")
CUDA_TESTS = [*_FILES, "-m", "sanitize", "-k", f"({' or '.join(_OPS)}) and not cpu"]
CPU_TESTS = [*_tests_of("C++")[1], "-k", "cpu or vector_width"]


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
    assert_passes(CUDA_TESTS, emulator.environment("thread"))


@pytest.mark.parametrize("instructions", ["default", "avx2"])
def test_cpu_kernels_on_narrower_vectors(instructions):
    assert_passes(CPU_TESTS, {**os.environ, "ATEN_CPU_CAPABILITY": instructions})
