"""The GPU kernels' launch settings that are worth trying, each as a patch of its launch rule."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def settings() -> dict[str, list[str]]:
    tilings = [f"rows={rows},warps={warps}" for rows in (1, 2, 4) for warps in (2, 4, 8)]
    return {
        "attention": tilings,
        "sinkhorn": ["one_block=0", "one_block=1"],
        "depthwise": [f"programs={programs}" for programs in (132, 528, 2112)],
    }


def applied(op: str, setting: str) -> AbstractContextManager[Any]:
    values = {name: int(value) for name, value in (part.split("=") for part in setting.split(","))}
    if op == "attention":
        from hmstunet_kernels.attention import gpu

        return mock.patch.object(gpu, "tiling", lambda *_: gpu.Tiling(**values))
    if op == "sinkhorn":
        rule = "hmstunet_kernels.sinkhorn.launch.fits_one_block"
        return mock.patch(rule, lambda *_: bool(values["one_block"]))
    return mock.patch("hmstunet_kernels.depthwise.gpu.WEIGHT_PROGRAMS", values["programs"])
