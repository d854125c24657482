"""One small step on the fused kernels against the reference, before a run trusts them."""

from dataclasses import asdict

import torch
from torch import Tensor

from hmstunet.data.loader import Batch
from hmstunet.errors import TrainingError, cause_of, is_out_of_memory
from hmstunet.loss import DMCountLoss
from hmstunet.model import HMSTUNet
from hmstunet.training.config import Precision
from hmstunet.training.step import STATS, TrainStep, make_optimizer
from hmstunet_kernels import Backend, BackendUnavailableError

# Rounding flips a few ReLUs and signs in the loss, each of which moves a gradient by a whole term.
# A wrong kernel is off by tens of percent.
_TOLERANCE = 0.05
_ADVICE = "train with --backend reference, and report the output of `hmstunet doctor`"


def check_against_reference(model: HMSTUNet, backend: Backend, *, bf16: bool) -> None:
    """Raise unless `backend` gives the reference's loss and gradients. The model is not changed."""
    # TF32 would blur the comparison. The other cuDNN flags keep their defaults.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = _step(model, "reference", "fp32")
        errors = _errors(_step(model, backend, "fp32"), exact)
        _require(errors, dict.fromkeys(errors, _TOLERANCE), "fp32")
        if bf16:  # too coarse to judge one tensor by, so the whole gradient is held to PyTorch's
            whole = _joined(exact)
            own = _errors(_joined(_step(model, "reference", "bf16")), whole)
            errors = _errors(_joined(_step(model, backend, "bf16")), whole)
            _require(errors, {name: 3 * own[name] + _TOLERANCE for name in own}, "bf16")


def _step(model: HMSTUNet, backend: Backend, precision: Precision) -> dict[str, Tensor]:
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
        step = TrainStep(copy, loss, optimizer, precision=precision, cuda_graph=False)
        try:
            terms = dict(zip(STATS, step.backward(batch, 2).cpu(), strict=False))
        except Exception as error:  # Triton, the driver and the extension each have their own
            explained = isinstance(error, BackendUnavailableError) or is_out_of_memory(error)
            if explained or backend == "reference":
                raise
            raise TrainingError(
                f"the fused kernels failed on {device} ({cause_of(error)}); {_ADVICE}"
            ) from error
    results = {f"the {name} term": terms[name] for name in ("count", "transport", "variation")}
    for name, parameter in copy.named_parameters():
        if parameter.grad is not None:
            results[f"the gradient of {name}"] = parameter.grad
    return results


def _joined(results: dict[str, Tensor]) -> dict[str, Tensor]:
    terms = {name: value for name, value in results.items() if name.endswith(" term")}
    gradients = [value.flatten() for name, value in results.items() if name not in terms]
    return terms | {"the gradient": torch.cat(gradients)}


def _errors(results: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    """Relative errors. The floor is for gradients that are zero but for rounding."""
    floor = 1e-5 * float(_joined(exact)["the gradient"].norm()) + 1e-12
    return {
        name: float((results[name] - value).norm() / (value.norm() + floor))
        for name, value in exact.items()
    }


def _require(errors: dict[str, float], limits: dict[str, float], precision: str) -> None:
    for name, error in errors.items():
        if not error <= limits[name]:
            raise TrainingError(
                f"the fused kernels disagree with the reference on this device: in {precision}, "
                f"{name} is off by {error:.0%}; {_ADVICE}"
            )
