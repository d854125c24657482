"""What a timing or a stored choice depends on: the card, and the libraries' versions."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{name} CPU ({vectors}, {torch.get_num_threads()} threads)"
    return str(device)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in ("hmstunet", "torch", "triton", "timm", "numpy"):
        found[package] = next((d.version for d in metadata.distributions(name=package)), None)
    return found | {"torch's CUDA": torch.version.cuda}


def default_cache_dir() -> Path:
    if folder := os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA"):
        return Path(folder, "hmstunet")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "hmstunet"
