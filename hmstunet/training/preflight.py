"""Each op, and then one small step, against the reference, before a run trusts the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor

from hmstunet.data.loader import Batch
from hmstunet.errors import TrainingError, cause_of, is_out_of_memory
from hmstunet.loss import DMCountLoss
from hmstunet.model import HMSTUNet
from hmstunet.training.step import STATS, TrainStep, make_optimizer
from hmstunet_kernels import Backend, BackendUnavailableError, choices, op_status
from hmstunet_kernels.accuracy import true_fp32
from hmstunet_kernels.declaration import REFERENCE, Problem
from hmstunet_kernels.ops import OPS
from hmstunet_kernels.tuning.sample import Sample

# Rounding flips a few ReLUs and signs in the loss, each of which moves a gradient by a whole term.
# A wrong kernel is off by tens of percent.
_TOLERANCE = 0.05
_ADVICE = "train with --backend reference, and report the output of `hmstunet doctor`"


def check_against_reference(model: HMSTUNet, backend: Backend, *, bf16: bool) -> None:
    """Raise unless `backend` gives the reference's loss and gradients. The model is not changed."""
    device = next(model.parameters()).device
    with true_fp32():  # TF32 would blur the comparison.
        exact = _step(model, "reference")
        with _blaming_the_kernels(device):
            # Validation is fp32 in any run.
            for dtype in (torch.float32, torch.bfloat16) if bf16 else (torch.float32,):
                _check_ops(device, dtype, backend)
            results = _step(model, backend)
    gradients = [value.norm() for name, value in exact.items() if not name.endswith(" term")]
    floor = 1e-5 * torch.stack(gradients).norm().item() + 1e-12  # for those that are zero
    for name, value in exact.items():
        error = ((results[name] - value).norm() / (value.norm() + floor)).item()
        if not error <= _TOLERANCE:
            raise _disagreement(f"in fp32, {name} is off by {error:.0%}")


def _check_ops(device: torch.device, dtype: torch.dtype, backend: Backend) -> None:
    """Every output and gradient of each plan that the run may take, by the accuracy rule."""
    for status in op_status(device):
        op = OPS[status.op]
        plans = {status.plan, *choices.winners(op.name, device)} - {REFERENCE}
        if backend == "fused" and status.can_fuse and not plans:
            plans = set(op.plans(device.type)) - {REFERENCE}
        for plan in sorted(plans):
            problem = Problem(op, op.small[0], dtype, device)
            if fault := Sample(problem).check(plan)[1]:
                raise _disagreement(f"in {problem}, {fault}")


def _disagreement(where: str) -> TrainingError:
    return TrainingError(
        f"the fused kernels disagree with the reference on this device: {where}; {_ADVICE}"
    )


@contextmanager
def _blaming_the_kernels(device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton, the driver and the extension each have their own
        if isinstance(error, BackendUnavailableError | TrainingError) or is_out_of_memory(error):
            raise
        raise TrainingError(
            f"the fused kernels failed on {device} ({cause_of(error)}); {_ADVICE}"
        ) from error


def _step(model: HMSTUNet, backend: Backend) -> dict[str, Tensor]:
    """The loss terms and gradients of a copy of the model on a fixed random batch."""
    device = next(model.parameters()).device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        images = torch.randint(256, (2, 128, 160, 3), dtype=torch.uint8)
        batch = Batch(images, 128 * torch.rand(200, 2), torch.tensor([0, 2, 200])).to(device)
        copy = HMSTUNet(**asdict(model.config), backend=backend).to(device)
        # Only the encoder: a trained head finds nobody in noise, and then passes no gradient.
        copy.encoder.load_state_dict(model.encoder.state_dict())
        copy.eval()  # statistics of so small a batch would magnify rounding many times over
        loss, optimizer = DMCountLoss(backend=backend), make_optimizer(copy, lr=0.0)
        step = TrainStep(copy, loss, optimizer, precision="fp32", cuda_graph=False)
        terms = dict(zip(STATS, step.backward(batch, 2).cpu(), strict=False))
    results = {f"the {name} term": terms[name] for name in ("count", "transport", "variation")}
    for name, parameter in copy.named_parameters():
        if parameter.grad is not None:
            results[f"the gradient of {name}"] = parameter.grad
    return results
