"""One optimiser step. Nothing in it reads a value back from the device."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hmstunet.data.loader import Batch, Normalize
from hmstunet.loss import DMCountLoss
from hmstunet.model import HMSTUNet
from hmstunet.training.config import Precision
from hmstunet.training.graph import GraphedBackward, leaving_no_trace
from hmstunet_kernels import Tuning, tune

# What a step returns, in order. `predicted` and `heads` are counts over the whole batch.
STATS = ("loss", "count", "transport", "variation", "predicted", "heads", "grad_norm", "skipped")


def make_optimizer(
    model: HMSTUNet, lr: float, *, encoder_lr: float | None = None, weight_decay: float = 0.0
) -> torch.optim.AdamW:
    """Fused AdamW with two groups: the encoder's parameters, then the others."""
    encoder = dict.fromkeys(model.encoder.parameters())
    groups: list[dict[str, Any]] = [
        {"params": list(encoder), "lr": lr if encoder_lr is None else encoder_lr},
        {"params": [parameter for parameter in model.parameters() if parameter not in encoder]},
    ]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=True)


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    """ "auto" means bf16 on a GPU that has it in hardware."""
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "bf16"


def batch_norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


class TrainStep:
    """Normalisation, forward, loss, backward and update: `stats = step(batch)`.

    A step whose loss or gradient is not finite changes nothing: not the weights, the optimiser
    or BatchNorm's statistics.

    Args:
        model: on its device, in training mode, and perhaps inside DistributedDataParallel.
        optimizer: one built with `fused=True`, which can skip an update without asking the host.
        clip: the largest norm of the whole gradient, or 0 for no limit.
        cuda_graph: on a single GPU, replay forward, loss and backward as one CUDA graph.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: DMCountLoss,
        optimizer: torch.optim.Optimizer,
        *,
        precision: Precision = "auto",
        clip: float = 0.0,
        cuda_graph: bool = True,
    ) -> None:
        if not optimizer.defaults.get("fused"):
            raise ValueError("the optimizer must be built with fused=True, as make_optimizer does")
        self.model, self.loss, self.optimizer, self.clip = model, loss, optimizer, clip
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        self.ddp = model if isinstance(model, DistributedDataParallel) else None
        self.processes = dist.get_world_size() if self.ddp else 1
        self.bf16 = uses_bf16(precision, self.device)
        self.normalize = Normalize(self.device)
        self.norms = batch_norms(model)
        graphed = cuda_graph and self.device.type == "cuda" and self.ddp is None
        self.graph = GraphedBackward(model) if graphed else None

    def __call__(self, *parts: Batch) -> Tensor:
        """Update once from this process's parts of a batch. Returns `STATS`, on the device."""
        statistics = [
            buffer
            for norm in self.norms
            for buffer in (norm.running_mean, norm.running_var)
            if norm.training and buffer is not None
        ]
        before = self._flatten(statistics)
        terms = self._accumulate(parts)
        after = self._flatten(statistics)
        if self.ddp:  # every process must take the same decision, and hold the same statistics
            shared = torch.cat([terms, after / self.processes])
            dist.all_reduce(shared)
            terms, after = shared[: len(terms)], shared[len(terms) :]

        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        skipped = ~torch.cat([terms, after, norm[None]]).isfinite().all()
        if self.clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        # This attribute is how GradScaler, too, tells a fused optimiser to leave everything as is.
        self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        self.optimizer.step()
        if statistics:
            kept = torch.where(skipped, before, after)
            torch.split_with_sizes_copy(kept, [len(s) for s in statistics], out=statistics)
        return torch.cat([terms, norm[None], skipped.float()[None]])

    def backward(self, part: Batch, batch_size: int) -> Tensor:
        """Add a part's share of the gradient to `.grad`. Returns its share of the first stats."""
        # Autocast's cache of cast weights cannot be captured, and no weight is used twice.
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            density = self.model(self.normalize(part.images))
        terms = self.loss(density, part.points, part.offsets, batch_size=batch_size)
        (terms.total * self.processes).backward()  # DistributedDataParallel averages
        with torch.no_grad():
            return torch.stack([*terms, density.sum(), part.offsets[-1].float()])

    def tune(self, part: Batch, keep: Tuning | None = None) -> Tuning:
        """Let the device choose the kernels for parts like this one. The model is not changed."""

        def trial_step() -> None:
            with leaving_no_trace(self.model), self.ddp.no_sync() if self.ddp else nullcontext():
                self.backward(part.to(self.device), len(part.images))

        return tune(trial_step, keep=keep)

    def _accumulate(self, parts: Sequence[Batch]) -> Tensor:
        batch_size = self.processes * sum(len(part.images) for part in parts)
        self.optimizer.zero_grad()
        terms = []
        for index, part in enumerate(parts, 1):
            part, last = part.to(self.device), index == len(parts)
            if self.graph:
                terms.append(self.graph(self.backward, part, batch_size, last=last))
                continue
            with self.ddp.no_sync() if self.ddp and not last else nullcontext():
                terms.append(self.backward(part, batch_size))
        return torch.stack(terms).sum(dim=0)

    def _flatten(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors) if tensors else torch.empty(0, device=self.device)
