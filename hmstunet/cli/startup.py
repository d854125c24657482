"""The import that most of a short command's time goes into."""

import atexit
import gc
import sys
from importlib import import_module


def import_network() -> None:
    """Import torch and timm, and keep the garbage collector off what they make.

    Those objects live until the process ends, and searching them for cycles is a large part of the
    time of counting one photo. They are released at exit, or Triton reports its types as leaked.
    """
    if "torch" in sys.modules:  # Then this is somebody else's process.
        return
    gc.disable()
    try:
        import_module("hmstunet.model")
        gc.freeze()
        atexit.register(gc.unfreeze)
    finally:
        gc.enable()
