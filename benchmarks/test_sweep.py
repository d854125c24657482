"""Every declared plan against its op's default, at the model's shapes.

A plan that wins on every card should become the default.
"""

import pytest

from benchmarks.timing import DEVICE
from hmstunet_kernels.declaration import Problem
from hmstunet_kernels.ops import OPS
from hmstunet_kernels.tuning.contest import hold_contest

WITH_A_CHOICE = [name for name, op in OPS.items() if DEVICE.type in op.kernels]


@pytest.mark.parametrize("name", WITH_A_CHOICE)
def test_plans(request, record, size, dtype, name):
    if DEVICE.type != "cuda" and request.config.getoption("shapes") != "full":
        pytest.skip("a CPU has one kernel for most ops, which their own benchmarks time")
    problems = [Problem(OPS[name], shape, dtype, DEVICE) for shape in OPS[name].in_model(size)]
    for choice in hold_contest(problems, budget=600):
        seconds = {trial.plan: trial.seconds for trial in choice.trials if trial.times}
        if not request.config.getoption("compile_only"):
            record("sweep", input=choice.problem, plan=choice.plan, plans=seconds)
        assert not choice.dropped, choice.reason
