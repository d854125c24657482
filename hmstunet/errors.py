"""Errors that a user can act on. The command line prints each as one line."""

import sys


class HMSTUNetError(Exception):
    """The base of this package's own errors."""


class InputError(HMSTUNetError, ValueError):
    """A file, folder or setting cannot be used. The message names it and the cause."""


class TrainingError(HMSTUNetError, RuntimeError):
    """A run cannot go on. Its last checkpoint is intact."""


def cause_of(error: BaseException) -> str:
    """A library's error as a phrase that can follow a file's name."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, a GPU or torch's CPU allocator (a plain RuntimeError) ran out of memory."""
    torch = sys.modules.get("torch")
    return (
        isinstance(error, MemoryError)
        or (torch is not None and isinstance(error, torch.OutOfMemoryError))
        or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
    )
