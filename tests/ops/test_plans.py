"""Every declared plan gives the right answer, so that `tune` may adopt any of them."""

import pytest
import torch

from hmstunet_kernels.declaration import Images
from hmstunet_kernels.ops import OPS
from tests.support.accuracy import FLOAT_DTYPES

from .cases import EVERY_PLAN


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("case", EVERY_PLAN, ids=str)
def test_plan(case, dtype):
    with case.activate() as target:
        error, fault = case.sample(dtype, target.device).check(case.plan)
    assert fault is None and error < 0.05


@pytest.mark.parametrize("factor", [1.02, 0.98, 0, torch.nan])
@pytest.mark.parametrize("case", [c for c in EVERY_PLAN if c.family == "cpu"], ids=str)
def test_the_rule_catches_a_factor_on_the_largest_result_in_bf16(case, factor, monkeypatch):
    sample = case.sample(torch.bfloat16, torch.device("cpu"))
    assert sample.check(case.plan)[1] is None
    results = sample.run(case.plan)
    results[0] = results[0] * factor
    monkeypatch.setattr(sample, "run", lambda plan: results)
    assert "result 0 is off" in sample.check(case.plan)[1]


@pytest.mark.parametrize("name", OPS)
def test_the_models_shapes_are_within_the_limits(name):
    shapes = OPS[name].in_model(Images(8, 2048, 2048))
    assert shapes and not any(map(OPS[name].limit, shapes))
