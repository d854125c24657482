"""Crowd counting with HMSTUNet (Zhao et al., Sensors 26(1):333, 2026) on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hmstunet.inference.counter import CrowdCounter
    from hmstunet.loss import DMCountLoss
    from hmstunet.model import HMSTUNet

__all__ = ["CrowdCounter", "DMCountLoss", "HMSTUNet"]
__version__ = "0.1.0"

# Imported on first use, so that `hmstunet --help` does not wait for torch.
_MODULES = {
    "CrowdCounter": "hmstunet.inference.counter",
    "DMCountLoss": "hmstunet.loss",
    "HMSTUNet": "hmstunet.model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
