"""A network's forward pass, replayed as a CUDA graph for the shapes that keep coming.

A batch of tiles is hundreds of short kernels, and a video sends the same batches for every frame.
Not yet run on a GPU.
"""

import threading
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hmstunet_kernels import graphs

_SEEN_BEFORE_CAPTURE = 8  # a capture costs several calls, which one photo would not win back
_MOST_GRAPHS = 4  # each holds its activations' memory

type Capture = Callable[[Callable[[], Tensor], torch.device], Callable[[], Tensor]]


class Replayed:
    """`Replayed(model)(x)` is `model(x)`, for a model in evaluation mode and without gradients.

    A graph reads the weights where they lie, so it sees every change to their values. If they have
    moved, the graphs are dropped.
    """

    def __init__(self, model: nn.Module, capture: Capture = graphs.capture) -> None:
        self.model, self.capture = model, capture
        self.lock = threading.Lock()
        self.addresses: list[int] = []
        self.seen: Counter[torch.Size] = Counter()
        self.graphs: dict[torch.Size, tuple[Tensor, Callable[[], Tensor]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayed, (self.model, self.capture)

    def __call__(self, x: Tensor) -> Tensor:
        with self.lock:
            addresses = [t.data_ptr() for t in chain(self.model.parameters(), self.model.buffers())]
            if addresses != self.addresses:
                self.addresses, self.seen, self.graphs = addresses, Counter(), {}
            self.seen[x.shape] += 1
            if self.seen[x.shape] == _SEEN_BEFORE_CAPTURE and len(self.graphs) < _MOST_GRAPHS:
                self._try_to_capture(x.clone())
            if x.shape not in self.graphs:
                return self.model(x)
            buffer, replay = self.graphs[x.shape]
            buffer.copy_(x)
            return replay().clone()

    def _try_to_capture(self, buffer: Tensor) -> None:
        """A graph is kept only if its first replay gives the eager result."""
        try:
            replay = self.capture(lambda: self.model(buffer), buffer.device)
        except (graphs.CaptureError, torch.OutOfMemoryError):
            return
        expected = self.model(buffer)
        if (replay() - expected).norm() <= 1e-4 * expected.norm():
            self.graphs[buffer.shape] = buffer, replay
