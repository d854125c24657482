"""Forward, loss and backward, replayed as one CUDA graph. Not yet run on a GPU.

At the paper's 256 px crops a step is thousands of small kernels, and launching them one by one
takes longer than running them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hmstunet.data.loader import Batch
from hmstunet.errors import TrainingError, cause_of
from hmstunet_kernels import graphs

_MIN_POINTS = 4096
_TOLERANCE = 0.02  # of a tensor's norm, on top of how far two eager runs are apart
_ADVICE = "pass --no-cuda-graph"


class Outputs(NamedTuple):
    stats: Tensor
    gradients: list[Tensor | None]


type Backward = Callable[[Batch, int], Tensor]
type Run = Callable[[], Outputs]


class GraphedBackward:
    """Replays `backward(part, batch_size)`, which returns stats and fills the model's gradients.

    The graph reads its batch from fixed buffers. It is captured with no gradients in place, so it
    writes them, and neither zeroes nor adds. It is captured again when a batch has another shape,
    or more points than the buffer. It keeps no reference to `backward`: a cycle with its owner
    would keep a dead graph's memory until the garbage collector ran.
    """

    def __init__(
        self, model: nn.Module, capture: Callable[[Run, torch.device], Run] = graphs.capture
    ) -> None:
        self.model, self.capture = model, capture
        self.parameters = list(model.parameters())
        self.shape: tuple[int, ...] = ()
        self.inputs: Batch | None = None
        self.replay: Run | None = None

    def __call__(self, backward: Backward, part: Batch, batch_size: int, *, last: bool) -> Tensor:
        """Add a part's gradients to `.grad`. Unless it is the `last`, another part follows."""
        shape, count = (batch_size, *part.images.shape), len(part.points)
        if self.inputs is None or shape != self.shape or count > len(self.inputs.points):
            self.replay = None  # frees the old graph's memory before the new one needs it
            points = part.points.new_zeros(max(2 * count, _MIN_POINTS), 2)
            self.inputs = Batch(part.images.clone(), points, part.offsets.clone())
            self.shape = shape
        inputs = self.inputs
        inputs.images.copy_(part.images)
        inputs.points[:count].copy_(part.points)  # the loss ignores rows past the last offset
        inputs.offsets.copy_(part.offsets)
        if self.replay is None:
            self.replay = self._checked_capture(lambda: backward(inputs, batch_size))

        stats, gradients = self.replay()
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is not None:
                parameter.grad += gradient
            else:  # the next replay overwrites the graph's own tensor
                parameter.grad = gradient if last else gradient.clone()
        return stats.clone()

    def _checked_capture(self, backward: Callable[[], Tensor]) -> Run:
        def run() -> Outputs:
            self.model.zero_grad()
            return Outputs(backward(), [parameter.grad for parameter in self.parameters])

        def without_trace[T](function: Callable[[], T]) -> T:
            with leaving_no_trace(self.model):
                return function()

        try:
            replay = without_trace(lambda: self.capture(run, self.parameters[0].device))
        except graphs.CaptureError as error:
            raise TrainingError(
                f"the step cannot be captured as a CUDA graph; {_ADVICE} ({cause_of(error)})"
            ) from error
        names = ["the loss", *(f"the gradient of {n}" for n, _ in self.model.named_parameters())]
        _require_same(names, without_trace(replay), without_trace(run), without_trace(run))
        return replay


def _require_same(names: list[str], replayed: Outputs, eager: Outputs, again: Outputs) -> None:
    """Libraries' sums differ between runs, so `again` shows how far apart two right ones are."""
    columns = ([outputs.stats, *outputs.gradients] for outputs in (replayed, eager, again))
    rows = {name: row for name, *row in zip(names, *columns, strict=True) if row[1] is not None}
    norms = [
        torch.stack([(ours - first).norm(), (second - first).norm(), first.norm()])
        for ours, first, second in rows.values()
    ]
    errors, spreads, sizes = torch.stack(norms).cpu().unbind(1)
    if not sizes.isfinite().all():  # this step will be skipped, whoever runs it
        return
    floor = 1e-5 * sizes[1:].norm()  # for gradients that are zero but for rounding
    fine = errors <= 3 * spreads + _TOLERANCE * sizes + floor
    for name, is_fine in zip(rows, fine.tolist(), strict=True):
        if not is_fine:
            raise TrainingError(f"the CUDA graph differs from the eager step in {name}; {_ADVICE}")


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what trial steps do to gradients, BatchNorm's statistics and the random state."""
    parameters, buffers = list(model.parameters()), list(model.buffers())
    gradients, values = [p.grad for p in parameters], [buffer.clone() for buffer in buffers]
    model.zero_grad()
    with torch.random.fork_rng(devices=[parameters[0].device] if parameters[0].is_cuda else []):
        yield
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
