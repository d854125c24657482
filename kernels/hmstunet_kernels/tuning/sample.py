"""A problem's inputs on its device, and any plan's results on them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import choices, graphs
from ..accuracy import disagreement, relative_error, true_fp32
from ..declaration import REFERENCE, Inputs, Problem


class Sample:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            inputs = problem.inputs or problem.op.draw(problem.shape, problem.dtype)
        self.inputs = [x if x is None else x.to(problem.device) for x in inputs]
        self.grad_out: Tensor | None = None

    def run(self, plan: str, inputs: Inputs | None = None) -> list[Tensor]:
        """The outputs and, for a problem with a backward pass, each input's gradient."""
        op, dtype, device = self.problem.op, self.problem.dtype, self.problem.device
        backward = self.problem.backward and op.differentiable
        leaves = [
            x if x is None else x.detach().requires_grad_(backward) for x in inputs or self.inputs
        ]
        low = dtype if dtype != torch.float32 else None
        with (
            choices.forcing(op.name, plan),
            torch.set_grad_enabled(backward),
            torch.autocast(device.type, low, enabled=low is not None, cache_enabled=False),
        ):
            backend = "reference" if plan == REFERENCE else "fused"
            out = op.call(self.problem.shape, *leaves, backend=backend)
        if not backward:
            return [out] if isinstance(out, Tensor) else list(out)
        if self.grad_out is None:  # In 8 bits of precision, so that every dtype holds it exactly.
            noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
            self.grad_out = noise.bfloat16().to(device, out.dtype)
        wanted = [x for x in leaves if x is not None]
        return [out.detach(), *torch.autograd.grad(out, wanted, self.grad_out.to(out.dtype))]

    @functools.cached_property
    def yardsticks(self) -> tuple[list[Tensor], list[Tensor]]:
        """The reference's results in the problem's dtype, and in float64."""
        wide = [x.double() if x is not None and x.is_floating_point() else x for x in self.inputs]
        with true_fp32():
            return self.run(REFERENCE), self.run(REFERENCE, wide)

    def check(self, plan: str) -> tuple[float, str | None]:
        """A plan's relative error, and how it breaks the accuracy rule if it does."""
        pytorch, exact = self.yardsticks
        with true_fp32():
            ours = pytorch if plan == REFERENCE else self.run(plan)
        fault = None if plan == REFERENCE else disagreement(ours, pytorch, exact)
        return (float("nan") if fault else relative_error(ours, exact)), fault

    def timed_call(self, plan: str) -> Callable[[], object]:
        """A warm call to time. On a GPU it replays a graph, or we would time Python."""
        call = functools.partial(self.run, plan)
        if self.problem.device.type == "cuda":
            return graphs.capture(call, self.problem.device)
        call()
        return call
