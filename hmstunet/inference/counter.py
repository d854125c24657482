"""Counts a photo. Prediction, evaluation and validation all come through here."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hmstunet.checkpoint import History, load_model
from hmstunet.data.images import (
    ImageSource,
    Pixels,
    Resize,
    Size,
    check_resize,
    open_image,
    resized_pixels,
)
from hmstunet.data.loader import Normalize
from hmstunet.devices import pick_device
from hmstunet.errors import InputError
from hmstunet.inference.replay import Replayed
from hmstunet.model import STRIDE
from hmstunet_kernels import Backend
from hmstunet_kernels.accuracy import true_fp32

# Pixels in one batch of tiles. They are fixed, so that a count does not depend on free memory.
_CPU_BATCH_PIXELS = 1 << 19
_GPU_BATCH_PIXELS = 1 << 22


@dataclass(frozen=True, eq=False)
class Prediction:
    count: float
    density: NDArray[np.float32]  # people per cell, [h, w]; it sums to `count`
    size: Size  # the upright photo's
    cell: tuple[float, float]  # a cell's width and height in the photo's pixels: 8, unless resized


class Prepared(NamedTuple):
    """A photo as the network sees it, with its size before any resizing."""

    pixels: Pixels
    size: Size


class CrowdCounter:
    """`CrowdCounter.load(weights)(photo).count`

    DCAB takes means over the whole map, so a model drifts on inputs larger than the crops it was
    trained on. Photos are therefore counted in tiles of that size. `tile=0` counts them whole.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        tile: int,
        resize: Resize | None = None,
        history: History | None = None,
    ) -> None:
        if tile % STRIDE or (tile and tile < 32):
            raise InputError(f"tile must be 0 or a multiple of {STRIDE} from 32 up, got {tile}")
        self.model, self.tile = model, tile
        self.resize, self.history = resize or Resize(), history or History()
        self.device = next(model.parameters()).device
        self.normalize = Normalize(self.device)
        self._replayed: Replayed | None = None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device = "auto",
        backend: Backend = "auto",
        tile: int | None = None,
    ) -> "CrowdCounter":
        """A checkpoint's model, with the tile size and the resizing that it was trained for."""
        device = pick_device(device)
        model, header = load_model(path, backend)
        counter = cls(
            model.to(device).eval(),
            tile=header.tile if tile is None else tile,
            resize=header.resize,
            history=header.history,
        )
        if device.type == "cuda" and backend != "reference":
            counter._replayed = Replayed(counter.model)
        return counter

    def __call__(self, photo: ImageSource) -> Prediction:
        """Count a file, a PIL image, or a uint8 RGB array [H, W, 3]."""
        return self.count(self.prepare(photo))

    def prepare(self, photo: ImageSource) -> Prepared:
        """The first half of a call: decode and resize. It may run on another thread."""
        image = open_image(photo)
        size = self.resize(image.size)
        check_resize(
            photo if isinstance(photo, str | os.PathLike) else "the image", image.size, size
        )
        return Prepared(resized_pixels(image, size), image.size)

    def count(self, photo: Prepared) -> Prediction:
        """The second half of a call: run the network, in fp32."""
        fp32 = torch.autocast(self.device.type, enabled=False)
        with torch.inference_mode(), fp32, true_fp32(), _evaluating(self.model):
            density = self._density(photo.pixels)
        count = float(density.sum(dtype=np.float64))
        if not math.isfinite(count):
            raise InputError("the weights give a density that is not finite: their run diverged")
        height, width, _ = photo.pixels.shape
        cell = STRIDE * photo.size[0] / width, STRIDE * photo.size[1] / height
        return Prediction(count, density, photo.size, cell)

    def _density(self, pixels: Pixels) -> NDArray[np.float32]:
        """Everything here is measured in cells, and so every tile lies on the map's own grid."""
        rows, columns = (math.ceil(side / STRIDE) for side in pixels.shape[:2])
        height, width = (min(self.tile // STRIDE or side, side) for side in (rows, columns))
        corners = list(product(range(0, rows, height), range(0, columns, width)))
        budget = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        batch_size = max(budget // (height * width * STRIDE**2), 1)

        replayed = self._replayed
        network = replayed if replayed and replayed.model is self.model else self.model
        density = torch.empty(rows, columns, device=self.device)
        for batch in batched(corners, batch_size):
            # The last tiles step back inside the photo, and give only the cells still missing.
            origins = [(min(y, rows - height), min(x, columns - width)) for y, x in batch]
            maps = network(self._tiles(pixels, origins, height, width))[:, 0]
            for (y, x), (top, left), cells in zip(batch, origins, maps, strict=True):
                density[y : top + height, x : left + width] = cells[y - top :, x - left :]
        return density.cpu().numpy()

    def _tiles(
        self, pixels: Pixels, origins: list[tuple[int, int]], height: int, width: int
    ) -> torch.Tensor:
        """Normalised tiles. Up to 7 px hang over the photo's edge, and are zero, as padding is."""
        tiles = np.zeros((len(origins), STRIDE * height, STRIDE * width, 3), np.uint8)
        filled = []
        for tile, (top, left) in zip(tiles, origins, strict=True):
            window = pixels[STRIDE * top :, STRIDE * left :][: tile.shape[0], : tile.shape[1]]
            tile[: window.shape[0], : window.shape[1]] = window
            filled.append(window.shape[:2])
        batch = self.normalize(torch.from_numpy(tiles).to(self.device))
        for image, (bottom, right) in zip(batch, filled, strict=True):
            image[:, bottom:] = 0
            image[:, :, right:] = 0
        return batch


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Count with a model that is being trained, and give each module its own mode back."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
