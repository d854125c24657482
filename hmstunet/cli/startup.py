"""The import that most of a short command's time goes into."""

import gc
import sys
from importlib import import_module


def import_network() -> None:
    """Import torch and timm, and keep the garbage collector off what they make.

    Those objects live until the process ends. Searching them for cycles, during the import and
    again at exit, took a quarter of the time of counting one photo.
    """
    if "torch" in sys.modules:  # Then this is somebody else's process.
        return
    gc.disable()
    try:
        import_module("hmstunet.model")
        gc.freeze()
    finally:
        gc.enable()
