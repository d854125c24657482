"""The folder that a run writes: its lock, its record of settings and its log of metrics."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy
import timm
import torch
from filelock import FileLock, Timeout

import hmstunet
from hmstunet import checkpoint
from hmstunet.console import log
from hmstunet.errors import InputError, cause_of
from hmstunet.files import replacing
from hmstunet.training.config import TrainConfig, flag
from hmstunet.training.splits import Splits
from hmstunet_kernels import Tuning

FORMAT_VERSION = 2
# A resumed run may move to another machine, change its length, or find its first weights elsewhere.
_MAY_CHANGE = {
    *("device", "backend", "precision", "accumulate", "checkpointing", "cuda_graph", "cache_dir"),
    *("tune", "epochs", "max_steps", "test", "weights", "encoder_weights"),
    *("label_frame", "label_class"),  # The summary of the photos shows if they change any label.
}


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder for this process. The system lets go of it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder}: another process is training in this folder") from None
    try:
        yield
    finally:
        lock.release()


def visible_names(folder: Path) -> set[str]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; --out must be a new or empty folder")
    return {path.name for path in folder.glob("[!.]*")}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.path / "last.safetensors"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def check_usable(self, resume: bool) -> None:
        """Refuse a folder where training would overwrite something."""
        # A record alone is what a run leaves that failed before its first epoch.
        names = visible_names(self.path)
        if names - {self.record.name} and self.record.name not in names:
            raise InputError(f"{self.path}: is not empty, and is not a run; choose another --out")
        if names - {self.record.name} and not resume:
            raise InputError(
                f"{self.path}: already holds a run; add --resume to go on with it, "
                "or choose another --out"
            )
        if names:
            self._read_record()
        # A kill before the first save of `last` leaves one epoch, which is simply trained again.
        epochs = len(self.metrics.read_bytes().splitlines()) if self.metrics.exists() else 0
        if not self.last.exists() and (
            epochs > 1 or (self.best.exists() and not self._best_is_from_first_epoch())
        ):
            advice = f"; to go on from its best weights, give --weights {self.best} and a new --out"
            raise InputError(
                f"{self.last}: is missing, so this run cannot resume, and starting afresh would "
                f"replace its results{advice * self.best.exists()}"
            )

    def _best_is_from_first_epoch(self) -> bool:
        try:
            first = json.loads(self.metrics.read_bytes())
            return bool(
                first["epoch"] == 1
                and first["step"] == checkpoint.load_header(self.best).history.step
            )
        except (OSError, KeyError, TypeError, ValueError):
            return False

    def settings(self) -> dict[str, Any] | None:
        """Those of a run that can resume here, if there is one."""
        return (
            self._read_record()["settings"] if self.record.exists() and self.last.exists() else None
        )

    def same_photos(self, splits: Splits, leaves_out_marks: bool) -> Splits:
        """The splits with which this run goes on. Refuses other photos or labels."""
        if not self.record.exists():
            return splits
        record = self._read_record()
        version, before = record["format_version"], record["photos"]
        if splits.summary(version) == before:
            return splits
        if self.last.exists() and (
            same := splits.as_divided_in(checkpoint.load_header(self.last).history)
        ):
            if same.summary(version) == before:
                return same
            # Format 1 counted every class of marks, and a linked folder as often as it was reached.
            if version == 1 and leaves_out_marks:
                log.warning(
                    f"{self.path}: began with marks that are now left out; going on without"
                )
                return same
        raise InputError(
            f"{self.path}: cannot resume with other photos or labels: "
            f"the data was {before}, now {splits.summary(version)}"
        )

    def check_same(self, config: TrainConfig) -> None:
        """Refuse to resume with settings that would make it another experiment."""
        if not self.record.exists():
            return
        record = self._read_record()
        before = _settings(TrainConfig()) | record["settings"]
        changes = {
            name: f"{flag(name)} was {before[name]}, now {value}"
            for name, value in _settings(config).items()
            if value != before.get(name)
        }
        if refused := [text for name, text in changes.items() if name not in _MAY_CHANGE]:
            raise InputError(
                f"{self.path}: cannot resume with other settings: {'; '.join(refused)}"
            )
        if changes:
            log.warning(f"resuming with other settings: {'; '.join(changes.values())}")

    def tuning(self) -> Tuning | None:
        """The kernels that this run chose when it last started, if it has."""
        stored = self._read_record().get("tuning") if self.record.exists() else None
        try:
            return Tuning.from_json(stored) if stored else None
        except (KeyError, TypeError, ValueError) as error:
            log.warning(f"{self.record}: its tuning is damaged ({cause_of(error)}); tuning again")
            return None

    def write_record(self, config: TrainConfig, photos: str, **facts: Any) -> None:
        versions = {
            module.__name__: module.__version__ for module in (hmstunet, torch, timm, numpy)
        }
        record = {
            "format_version": FORMAT_VERSION,
            "settings": _settings(config),
            "photos": photos,
            **facts,
            "versions": versions | {"python": platform.python_version()},
        }
        write_json(self.record, record)

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        """Append a line. It is on the disk before any checkpoint that comes after it."""
        try:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.metrics)) from error

    def rewind_metrics(self, step: int) -> None:
        """Drop a torn last line, and the lines after `step`, which the run will write again."""
        if not self.metrics.exists():
            return
        *lines, _torn = self.metrics.read_bytes().split(b"\n")
        try:
            kept = [line + b"\n" for line in lines if line and json.loads(line)["step"] <= step]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.metrics}: damaged ({cause_of(error)})") from error
        with replacing(self.metrics) as partial:
            partial.write_bytes(b"".join(kept))

    def _read_record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record.read_bytes())
            newer = record["format_version"] > FORMAT_VERSION
            if not newer and not {"settings", "photos"} <= record.keys():
                raise ValueError("it lacks the settings")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.record}: not a run's record ({cause_of(error)})") from error
        if newer:
            raise InputError(f"{self.record}: was written by a newer release; upgrade hmstunet")
        return record


def _settings(config: TrainConfig) -> dict[str, Any]:
    """The settings as they read back from JSON."""
    settings: dict[str, Any] = json.loads(json.dumps(asdict(config), default=str))
    return settings
