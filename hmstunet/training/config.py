"""A run's settings, and the named recipes that they start from. This module imports no torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hmstunet.errors import InputError
from hmstunet.limits import MAXIMA

Precision = Literal["auto", "fp32", "bf16"]
Schedule = Literal["constant", "cosine"]
ValidateOn = Literal["held-out", "test", "nothing"]

_LARGE_PHOTOS = {"crop": 512, "min_side": 512, "max_side": 2048}
_SHORT_RUN = {
    "schedule": "cosine",
    "clip": 1e3,
    "average": 0.998,
    "rescale": 1.3,
    "jitter": 0.25,
    "blank": 0.03,
}
RECIPES: dict[str, dict[str, Any]] = {
    "sha": {"crop": 256, "weight_decay": 5e-3},
    "shb": {"crop": 512, "weight_decay": 5e-3},
    "ucf-cc-50": {"crop": 512},
    "qnrf": {**_LARGE_PHOTOS, "batch_size": 32},
    "nwpu": {"crop": 384, "min_side": 384, "long_side": 1920},
    "jhu": _LARGE_PHOTOS,
    "quick": {
        **_SHORT_RUN,
        "encoder": "convnext_atto.d2_in1k",
        "epochs": 120,
        "lr": 6e-4,
        "encoder_lr": 2e-4,
        "warmup_steps": 100,
        "weight_decay": 0.05,
        "drop_test_copies": True,
    },
    "refine": {
        **_SHORT_RUN,
        "epochs": 60,
        "lr": 3e-4,
        "encoder_lr": 1e-4,
        "warmup_steps": 100,
        "weight_decay": 0.05,
        "drop_test_copies": True,
        "freeze_bn": True,
        "focus": 0.7,
        "transport_weight": 0.03,
    },
    "custom": {**_SHORT_RUN, "epochs": 100, "lr": 1e-4, "warmup_steps": 20},
}
_MINIMA = {
    **dict.fromkeys(("epochs", "max_steps", "batch_size", "accumulate", "val_every", "rescale"), 1),
    **dict.fromkeys(("encoder_lr", "weight_decay", "warmup_steps", "clip", "seed"), 0),
    **dict.fromkeys(("transport_weight", "variation_weight"), 0),
    **dict.fromkeys(("min_side", "max_side", "long_side"), 0),
}


@dataclass(frozen=True)
class TrainConfig:
    """Each field is a flag of `hmstunet train`, which describes it. Defaults are the paper's."""

    recipe: str = "custom"
    # The model
    encoder: str = "convnext_small.fb_in1k"
    mdca_kernel_size: int = 1
    decoder_width: int = 96
    msvit_strides: tuple[int, ...] = (8, 16, 32)
    dcab_strides: tuple[int, ...] = (8, 16, 32)
    pretrained: bool = True
    encoder_weights: Path | None = None
    weights: Path | None = None
    freeze_bn: bool = False
    # The data
    crop: int = 256
    batch_size: int = 8
    min_side: int = 0
    max_side: int = 0
    long_side: int = 0
    label_frame: Literal["auto", "upright", "stored"] = "auto"
    label_class: str | None = None
    fold: int | None = None
    drop_test_copies: bool = False
    rescale: float = 1.0
    jitter: float = 0.0
    blank: float = 0.0
    focus: float = 0.0
    seed: int = 0
    # The optimiser and the loss
    epochs: int | None = 1000
    max_steps: int | None = None
    lr: float = 1e-5
    encoder_lr: float | None = None
    weight_decay: float = 1e-4
    warmup_steps: int = 0
    schedule: Schedule = "constant"
    clip: float = 0.0
    average: float = 0.0
    transport_weight: float = 0.1
    variation_weight: float = 0.1
    # Validation
    validate_on: ValidateOn = "held-out"
    val_fraction: float = 0.1
    val_every: int | None = None
    test: bool = False
    # The machine
    device: str = "auto"
    backend: Literal["auto", "fused", "reference"] = "auto"
    precision: Precision = "auto"
    accumulate: int = 1
    checkpointing: bool = False
    cuda_graph: bool = True
    tune: bool | None = None
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        for name, least in _MINIMA.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise InputError(f"{flag(name)} must be at least {least}, got {value}")
        for name in ("jitter", "blank", "focus", "average"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise InputError(f"{flag(name)} must be at least 0 and under 1, got {value}")
        for name, most in MAXIMA.items():
            if (value := getattr(self, name)) > most:
                raise InputError(f"{flag(name)} must be at most {most}, got {value}")
        if not 0 < self.lr < math.inf:
            raise InputError(f"--lr must be more than 0, got {self.lr}")
        if self.crop < 64 or self.crop % 8:
            raise InputError(f"--crop must be a multiple of 8, from 64 up, got {self.crop}")
        if not 0 < self.val_fraction < 1:
            raise InputError(
                f"--val-fraction must be between 0 and 1, got {self.val_fraction}; "
                "to train on every photo, pass --validate-on nothing"
            )

    def total_steps(self, steps_per_epoch: int) -> int:
        return min(filter(None, [(self.epochs or 0) * steps_per_epoch, self.max_steps]))

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of the full learning rates that a step, counted from 0, uses."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.schedule == "constant":
            return 1.0
        done = (step - self.warmup_steps) / max(total_steps - self.warmup_steps, 1)
        return (1 + math.cos(math.pi * done)) / 2


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def from_recipe(recipe: str, **overrides: Any) -> TrainConfig:
    if recipe not in RECIPES:
        raise InputError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    if "max_steps" in overrides:  # it replaces the recipe's length, which may be shorter
        overrides.setdefault("epochs", None)
    return TrainConfig(recipe, **(RECIPES[recipe] | overrides))
