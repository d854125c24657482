"""What a first launch would trip on, read from the real kernels' machine code."""

import pytest

from tests.support.compile_for_gpu import MODEL_CASES, launches
from tests.support.sass import extension_kernels
from tests.support.stub_driver import SMALLEST_SHARED_MEMORY

pytestmark = pytest.mark.parametrize("architecture", [80, 90])


def assert_can_launch(row):
    assert row["registers"] * row["threads"] <= 65536, row
    assert row["atomics"] == 0, row
    if "grids" in row:
        assert row["shared_bytes"] <= SMALLEST_SHARED_MEMORY, row
        assert all(0 < x < 2**31 and y == z == 1 for x, y, z in row["grids"]), row
        assert row["builds"] == 1, f"compiled again for a new size: {row}"


def test_the_models_triton_kernels(architecture):
    rows = launches(architecture)
    assert {row["case"] for row in rows} == set(MODEL_CASES)
    for row in rows:
        assert_can_launch(row)
        assert row["stack_bytes"] == 0, row
        if "attention" in row["case"]:
            assert row["shared_bytes"] == 0, f"a tile changes layout: {row}"
        if row["kernel"] == "attention_forward_kernel":
            assert (row["wide_loads"], row["wide_stores"]) == (row["loads"], row["stores"]), row
            assert row["per_element"] <= 75 or "bfloat16" not in row["case"], row


def test_unusual_attention_compiles(architecture):
    cases = {
        80: ["float32:1:1:zeros", "float16:72:5:mask"],
        90: ["bfloat16:7:3:mask", "bfloat16:128:7:zeros"],
    }
    rows = launches(architecture, tuple(f"attention:{case}" for case in cases[architecture]))
    assert len(rows) == 6
    for row in rows:
        assert_can_launch(row)


def test_the_cuda_kernels(architecture):
    rows = extension_kernels(architecture)
    if not rows:
        pytest.skip(f"TORCH_CUDA_ARCH_LIST left sm_{architecture} out of this build")
    for row in rows:
        assert_can_launch(row)
        assert row["stack_bytes"] == 0, row
        if row["kernel"].endswith("true>"):
            assert row["wide_loads"] and row["wide_stores"], row
