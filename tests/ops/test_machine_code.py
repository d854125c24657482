"""What a first launch would trip on, read from the real kernels' machine code."""

import pytest

from harness.compile_for_gpu import launches, model_cases
from harness.sass import extension_kernels
from harness.stub_driver import SMALLEST_SHARED_MEMORY

pytestmark = pytest.mark.parametrize("architecture", [80, 90])


def assert_can_launch(row):
    assert row["registers"] * row["threads"] <= 65536, row
    assert row["atomics"] == 0, row
    if "grids" in row:
        assert row["shared_bytes"] <= SMALLEST_SHARED_MEMORY, row
        assert all(0 < x < 2**31 and y == z == 1 for x, y, z in row["grids"]), row
        assert row["builds"] == 1, f"compiled again for a new size: {row}"


def test_the_models_triton_kernels(architecture):
    finest = slice(1)
    cases = model_cases(shapes=slice(1, None))
    # The on-chip MLP at its widest, and the epilogues where they serve the most blocks.
    block = [case for case in cases if case["op"] == "convnext_block"]
    cases += [block[0] | {"plan": "D"}, block[1] | {"plan": "C"}]
    cases += model_cases(every_plan=True, shapes=finest)
    cases += model_cases(["float32" if architecture == 80 else "float16"], shapes=finest)
    rows = launches(architecture, cases)
    assert {(row["op"], row["plan"]) for row in rows} == {(c["op"], c["plan"]) for c in cases}
    for row in rows:
        assert_can_launch(row)
        assert row["stack_bytes"] == 0, row
        assert bool(row["tensor_core_instructions"]) == (
            row["computes_a_product"] and row["dtype"] != "float32"
        ), row
        if row["kernel"].startswith("depthwise") and row["dtype"] != "float32":
            assert row["wide_loads"] == row["loads"], row
        if row["op"] == "attention":
            assert row["shared_bytes"] == 0, f"a tile changes layout: {row}"
        if row["kernel"] == "attention_forward_kernel":
            assert (row["wide_loads"], row["wide_stores"]) == (row["loads"], row["stores"]), row
            if (row["dtype"], row["plan"]) == ("bfloat16", "tall"):
                assert row["per_element"] <= 75, row

    # The depthwise forward and both its gradients, which are 147 multiply-adds an element.
    convolving = [row for row in rows if (row["plan"], row["dtype"]) == ("B", "bfloat16")]
    costs = [row["per_element"] for row in convolving if row["per_element"]]
    assert len(costs) == 3 and sum(costs) <= 300, costs


def test_unusual_attention_compiles(architecture):
    unusual = {
        80: [("float32", 1, 1, False), ("float16", 72, 5, True)],
        90: [("bfloat16", 7, 3, True), ("bfloat16", 128, 7, False)],
    }
    cases = [
        {"op": "attention", "plan": "tall", "dtype": dtype}
        | {"shape": {"head_size": d, "kernel_size": k, "masked": masked}}
        for dtype, d, k, masked in unusual[architecture]
    ]
    rows = launches(architecture, cases)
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
