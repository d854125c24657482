"""Batches of random crops. A batch is a function of the seed and the step, and of nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hmstunet.data.augment import Augmentation
from hmstunet.data.cache import CachedSample
from hmstunet.threads import prefetch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Batch(NamedTuple):
    images: Tensor  # uint8 [B, H, W, 3]
    points: Tensor  # float32 [total, 2]; image i has rows offsets[i] to offsets[i + 1]
    offsets: Tensor  # int64 [B + 1]

    def to(self, device: torch.device) -> "Batch":
        """A copy on the device. The host does not wait for it."""
        pin = device.type == "cuda" and self.images.is_cpu
        return Batch(*((t.pin_memory() if pin else t).to(device, non_blocking=pin) for t in self))


class Normalize:
    """Turns uint8 [B, H, W, 3] into the network's channels-last [B, 3, H, W], on the device."""

    def __init__(self, device: torch.device) -> None:
        self.mean = 255 * torch.tensor(IMAGENET_MEAN, device=device)
        self.std = 255 * torch.tensor(IMAGENET_STD, device=device)

    def __call__(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class CropLoader:
    """Each epoch takes one crop of every photo, and fills its last batch with a second of some.

    There is no state to save for a resumed run, and a batch holds the same crops however it is
    split over processes and accumulation steps.
    """

    samples: Sequence[CachedSample]
    crop: int
    batch_size: int
    seed: int = 0
    augmentation: Augmentation = field(default_factory=Augmentation)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def batch(self, step: int, slots: range | None = None) -> Batch:
        """The batch of a step, or the crops at `slots` in it."""
        slots = range(self.batch_size) if slots is None else slots
        epoch, index = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.samples)).tolist()
        images = np.empty((len(slots), self.crop, self.crop, 3), np.uint8)
        points = [
            self.augmentation.crop(
                self.samples[order[(index * self.batch_size + slot) % len(order)]],
                np.random.default_rng([self.seed, 1, step, slot]),
                image,
            )
            for slot, image in zip(slots, images, strict=True)
        ]
        offsets = np.cumsum([0, *map(len, points)], dtype=np.int64)
        return Batch(*map(torch.from_numpy, (images, np.concatenate(points), offsets)))

    def batches(self, steps: range, parts: Sequence[range]) -> Iterator[list[Batch]]:
        """For each step, these parts of its batch, cut ahead of time on other threads."""
        jobs = prefetch(lambda step: [self.batch(step, part) for part in parts], steps, workers=2)
        return (job.result() for job in jobs)
