"""Checkpoints: one safetensors file with the weights and all that is needed to count with them.

docs/training.md describes the format. Every release reads all earlier versions of it, so a new
field needs a default, and any other change a new version.
"""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from hmstunet.data.images import Resize
from hmstunet.errors import InputError, TrainingError, cause_of
from hmstunet.files import replacing, require_file
from hmstunet.limits import MAXIMA
from hmstunet.model import HMSTUNet, ModelConfig
from hmstunet_kernels import Backend

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("weights") / "atto.safetensors"  # see docs/model-card.md
_KEY = "hmstunet"  # one metadata entry: safetensors writes several in no fixed order
_STATE = "state/"  # the prefix of tensors that only a resumed run needs


@dataclass(frozen=True)
class History:
    """Where weights came from. Photos are listed by `Sample.fingerprint`."""

    step: int = 0
    fold: int | None = None
    trained_on: list[str] = field(default_factory=list)
    validated_on: list[str] = field(default_factory=list)
    chosen_at_mae: float | None = None  # set if validation chose these weights among others
    chose_ancestors: list[str] = field(default_factory=list)  # of weights that were fine-tuned

    @property
    def chosen_on(self) -> list[str]:
        """The photos that chose these weights, or those that they started from."""
        return self.chose_ancestors + (self.validated_on if self.chosen_at_mae is not None else [])


@dataclass(frozen=True)
class Header:
    """What a checkpoint says about its weights."""

    model: ModelConfig
    tile: int
    resize: Resize = field(default_factory=Resize)
    history: History = field(default_factory=History)


def save_checkpoint(
    path: Path, model: HMSTUNet, header: Header, state: Mapping[str, torch.Tensor] | None = None
) -> None:
    """Write atomically. `state` is whatever a resumed run needs besides the weights."""
    tensors = model.state_dict() | {_STATE + name: value for name, value in (state or {}).items()}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    for name, value in tensors.items():
        if not value.isfinite().all():
            raise TrainingError(f"{path}: not written, because {name} is not finite")
    metadata: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **asdict(header),
        "crc32": {"weights": _checksum(tensors, False), "state": _checksum(tensors, True)},
    }
    metadata["crc32"]["header"] = _header_checksum(metadata)
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {_KEY: json.dumps(metadata)}))


def load_header(path: Path) -> Header:
    return _read(path, state=None)[0]


def load_weights(path: Path, model: HMSTUNet) -> None:
    """Put a checkpoint's weights into a model of its configuration."""
    weights = _read(path, state=False)[1]
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path}: its tensors do not fit the model that it describes") from error


def load_state(path: Path) -> dict[str, torch.Tensor]:
    """The `state` that was given to `save_checkpoint`."""
    return {name.removeprefix(_STATE): value for name, value in _read(path, state=True)[1].items()}


def load_model(
    path: str | os.PathLike[str] | None, backend: Backend = "auto", *, checkpointing: bool = False
) -> tuple[HMSTUNet, Header]:
    """A checkpoint's model, or the shipped one, on the CPU. Nothing is downloaded or unpickled."""
    path = SHIPPED if path is None else Path(path)
    header = load_header(path)
    try:
        with torch.random.fork_rng(devices=[]):
            model = HMSTUNet(**asdict(header.model), backend=backend, checkpointing=checkpointing)
    except ValueError as error:
        raise InputError(f"{path}: cannot build its model: {cause_of(error)}") from error
    load_weights(path, model)
    return model, header


def _read(path: Path, *, state: bool | None) -> tuple[Header, dict[str, torch.Tensor]]:
    """The header, with the state's tensors (True), the weights (False) or neither (None)."""
    if path == Path("shipped") and not path.is_file():
        path = SHIPPED
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name a file, such as {path / 'best.safetensors'}")
    if not path.exists():
        raise InputError(f"{path}: no such checkpoint")
    require_file(path)
    try:
        with safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            names = [name for name in file.keys() if name.startswith(_STATE) == state]  # noqa: SIM118
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: damaged, or not a safetensors checkpoint ({cause_of(error)})"
        ) from error
    if text is None:
        raise InputError(f"{path}: a safetensors file, but not an hmstunet checkpoint")
    try:
        metadata = json.loads(text)
        version = metadata["format_version"]
        header = _parse_header(metadata) if version <= FORMAT_VERSION else None
        expected = metadata["crc32"]["state" if state else "weights"] if header else None
        # Format 1 has no checksum of its header.
        covered = header and (version != 1 or "header" in metadata["crc32"])
        intact = not covered or metadata["crc32"]["header"] == _header_checksum(metadata)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged: its description is unreadable ({error!r})") from error
    if header is None:
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade hmstunet"
        )
    if not intact:
        raise InputError(f"{path}: damaged: its description does not match its checksum")
    if state is not None and _checksum(tensors, state) != expected:
        raise InputError(f"{path}: damaged: its tensors do not match their checksum")
    return header, tensors


def _parse_header(metadata: dict[str, Any]) -> Header:
    model: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in metadata["model"].items()
    }
    header = Header(
        ModelConfig(**model),
        metadata["tile"],
        Resize(**metadata["resize"]),
        History(**metadata["history"]),
    )
    limits = MAXIMA | {"tile": MAXIMA["crop"], "step": 2**53}
    values = {"tile": header.tile, **metadata["resize"], **model, "step": header.history.step}
    for name in limits.keys() & values.keys():
        if type(values[name]) is not int or not 0 <= values[name] <= limits[name]:
            raise ValueError(f"{name} is {values[name]!r}, and must be from 0 to {limits[name]}")
    history = header.history
    lists = (history.trained_on, history.validated_on, history.chose_ancestors)
    names = [header.model.encoder, *(name for photos in lists for name in photos)]
    if not all(type(name) is str for name in names) or not all(type(x) is list for x in lists):
        raise ValueError("the encoder and the photos must be named by strings")
    float(history.chosen_at_mae or 0)
    return header


def _header_checksum(metadata: dict[str, Any]) -> int:
    """CRC-32 of all the rest, as JSON with sorted keys."""
    others = {name: value for name, value in metadata["crc32"].items() if name != "header"}
    return zlib.crc32(json.dumps(metadata | {"crc32": others}, sort_keys=True).encode())


def _checksum(tensors: Mapping[str, torch.Tensor], state: bool) -> int:
    """CRC-32 of the state's or the weights' bytes, in order of name."""
    checksum = 0
    for name in sorted(tensors):
        if name.startswith(_STATE) == state and tensors[name].numel():
            checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
