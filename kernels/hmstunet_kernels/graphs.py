"""Recording a function's kernels as a CUDA graph. Not yet run on a GPU."""

import gc
from collections.abc import Callable

import torch

_WARM_UP_RUNS = 3  # As in PyTorch's notes: kernels compile and libraries set up outside a capture.


class CaptureError(RuntimeError):
    """A function that runs eagerly cannot be captured. The message is the first cause."""


def capture[T](function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """A function that reruns the kernels, and always returns the same tensors.

    It holds no reference to `function`, so the graph is freed as soon as it is.
    """
    with torch.cuda.device(device):
        caller, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                function()
            graph, output = _record(function, stream)
        caller.wait_stream(stream)

    def replay() -> T:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


def _record[T](function: Callable[[], T], stream: torch.Stream) -> tuple[torch.cuda.CUDAGraph, T]:
    gc.collect()  # Freeing a dead graph in the middle of this capture would ruin it.
    graph, causes = torch.cuda.CUDAGraph(), []
    try:
        with torch.cuda.graph(graph, stream=stream):  # type: ignore[arg-type]
            try:
                output = function()
            except RuntimeError as error:  # Ending the ruined capture raises too, and hides this.
                causes.append(error)
                raise
    except RuntimeError as error:
        cause = causes[0] if causes else error
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise CaptureError(str(cause)) from cause
    return graph, output
