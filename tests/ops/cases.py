"""Each declared op's small shapes on each family of kernels, for tests of what all ops must do."""

import contextlib
from dataclasses import dataclass

import torch

from hmstunet_kernels import choices
from hmstunet_kernels.declaration import REFERENCE, Op, Problem
from hmstunet_kernels.ops import OPS
from hmstunet_kernels.tuning.sample import Sample
from tests.support.accuracy import random
from tests.support.targets import Target

FAMILIES = {"cpu": "cpu", "cuda": "gpu"}


@dataclass(frozen=True)
class Case:
    op: Op
    shape: tuple
    family: str
    plan: str

    def __str__(self):
        return f"{self.op.name}-{self.family}-{self.plan}-{self.op.small.index(self.shape)}"

    def __call__(self, *inputs, backend="fused"):
        return self.op.call(self.shape, *inputs, backend=backend)

    @contextlib.contextmanager
    def activate(self):
        with Target(self.family).activate() as target, choices.forcing(self.op.name, self.plan):
            yield target

    def inputs(self, device, grown=0):
        """`grown` is added to the sizes that one compiled graph must serve."""
        sizes = {n: v for n, v in self.shape._asdict().items() if n in ("batch", "height", "width")}
        shape = self.shape._replace(**{name: size + grown for name, size in sizes.items()})
        return [x if x is None else x.to(device) for x in self.op.draw(shape, torch.float32)]

    def draw(self, device, grown=0):
        """(inputs, grad_out)."""
        inputs = self.inputs(device, grown)
        return inputs, random(*self(*inputs, backend="reference").shape, device=device)

    def sample(self, dtype, device):
        return Sample(Problem(self.op, self.shape, dtype, device))


EVERY_PLAN = [
    Case(op, shape, FAMILIES[family], plan)
    for op in OPS.values()
    for family, kernels in op.kernels.items()
    for plan in kernels.plans
    if plan != REFERENCE
    for shape in op.small
]
_FIRST_PLAN = {(c.op, c.family, c.shape): c for c in reversed(EVERY_PLAN)}
# An op's plans share its autograd code, so one stands for all. So does one shape that has no None.
CASES = [
    case
    for case in reversed(_FIRST_PLAN.values())
    if all(x is not None for x in case.inputs("cpu"))
]
