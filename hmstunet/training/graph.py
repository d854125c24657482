"""Forward, loss and backward, replayed as one CUDA graph. Not yet run on a GPU.

At the paper's 256 px crops a step is thousands of small kernels, and launching them one by one
takes longer than running them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hmstunet.data.loader import Batch
from hmstunet.errors import TrainingError, cause_of, is_out_of_memory

_MIN_POINTS = 4096
_WARM_UP_RUNS = 3  # as in PyTorch's notes: kernels compile and libraries set up outside the capture

Replay = Callable[[], Tensor]


def capture_cuda_graph(function: Replay) -> Replay:
    """Record a function's kernels. The result reruns them, and always returns one tensor."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUNS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            output = function()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise TrainingError(
            f"the step cannot be captured as a CUDA graph; pass --no-cuda-graph ({cause_of(error)})"
        ) from error

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class GraphedBackward:
    """Stands in for `backward(part, batch_size)`, which adds to the model's gradients.

    The graph reads its batch from fixed buffers, and adds into `.grad` tensors that must stay in
    place. It is captured again when a batch has another shape, or more points than the buffer.
    """

    def __init__(
        self,
        backward: Callable[[Batch, int], Tensor],
        model: nn.Module,
        capture: Callable[[Replay], Replay] = capture_cuda_graph,
    ) -> None:
        self.backward, self.model, self.capture = backward, model, capture
        self.shape: tuple[int, ...] = ()
        self.inputs: Batch | None = None
        self.replay: Replay | None = None

    def __call__(self, part: Batch, batch_size: int) -> Tensor:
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
            with _leaving_no_trace(self.model):
                self.replay = self.capture(lambda: self.backward(inputs, batch_size))
        return self.replay().clone()


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what the warm-up runs do to gradients, BatchNorm statistics and random state."""
    tensors = list(model.buffers())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
            tensors.append(parameter.grad)
    saved = [tensor.clone() for tensor in tensors]
    with torch.random.fork_rng(devices=[tensors[0].device] if tensors[0].is_cuda else []):
        yield
    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)
