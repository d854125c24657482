"""Watches a run: turns the steps' stats into metrics, notices trouble, and feeds TensorBoard."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hmstunet.console import log
from hmstunet.errors import TrainingError
from hmstunet.training.step import STATS

if TYPE_CHECKING:
    from PIL import Image

_PATIENCE = 25  # steps; by then Adam's momentum, which alone can revive a dead map, has faded
_NOT_FINITE = (
    "the loss or its gradient was not finite for the last {} steps, which were skipped; "
    "the likely cause is a learning rate that is too high (lower --lr, or add --warmup-steps)"
)
_DEAD = (
    "the density map was all zeros for the last {} steps with people in them, and its ReLU passes "
    "no gradient there; the likely cause is a learning rate that is too high (lower --lr, or add "
    "--warmup-steps), or else crops that are nearly all empty"
)


@dataclass
class Monitor:
    """The stats of the steps since the last report, which stay on the device until the next."""

    pending: list[Tensor] = field(default_factory=list)
    skipped_streak: int = 0
    dead_streak: int = 0

    def summarize(self) -> dict[str, Any]:
        """The means over the pending steps that were taken. This is the one wait for the device."""
        rows = [dict(zip(STATS, row, strict=True)) for row in torch.stack(self.pending).tolist()]
        self.pending.clear()
        for row in rows:
            self.skipped_streak = self.skipped_streak + 1 if row["skipped"] else 0
            if row["heads"] and not row["skipped"]:
                self.dead_streak = 0 if row["predicted"] else self.dead_streak + 1
        taken = [row for row in rows if not row["skipped"]]
        names = ("loss", "count", "transport", "variation", "grad_norm")
        means = {name: sum(row[name] for row in taken) / len(taken) for name in names if taken}
        if len(taken) < len(rows) and not self.skipped_streak:
            log.warning(f"skipped {len(rows) - len(taken)} steps whose gradient was not finite")
        return means | {"skipped_steps": len(rows) - len(taken)}

    def check(self, total_steps: int) -> None:
        """Warn of a run that has stopped learning, and end one that will not start again."""
        for streak, message in ((self.skipped_streak, _NOT_FINITE), (self.dead_streak, _DEAD)):
            if streak >= min(_PATIENCE, total_steps):
                raise TrainingError(message.format(streak))
            if streak:
                log.warning(message.format(streak))

    def state(self) -> dict[str, Tensor]:
        pending = torch.stack(self.pending) if self.pending else torch.empty(0, len(STATS))
        pending = pending.nan_to_num(0, 0, 0)  # only in skipped steps, whose values are not used
        return {
            "pending": pending,
            "streaks": torch.tensor([self.skipped_streak, self.dead_streak]),
        }

    def load_state(self, state: dict[str, Tensor], device: torch.device) -> None:
        self.pending = list(state["pending"].to(device))
        self.skipped_streak, self.dead_streak = state["streaks"].tolist()


class Board:
    """TensorBoard's files, created at the first report."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self.folder, self.first_step = folder, first_step
        self.writer: Any = None

    def write(self, metrics: dict[str, Any], pictures: "list[Image.Image]") -> None:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter  # slow to import

            # A resumed run hides what was logged after its checkpoint.
            self.writer = SummaryWriter(self.folder, purge_step=self.first_step)
        step = metrics["step"]
        for name, value in metrics.items():
            if name not in ("step", "epoch"):
                tag = name.replace("val_", "val/") if name.startswith("val_") else f"train/{name}"
                self.writer.add_scalar(tag, value, step)
        for index, picture in enumerate(pictures):
            self.writer.add_image(f"density/{index}", np.array(picture), step, dataformats="HWC")
        self.writer.flush()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
