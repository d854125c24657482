"""A data set: its labelled photos by split, and what is wrong with it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hmstunet.console import log
from hmstunet.data.images import ImageHeader, Size, read_header
from hmstunet.data.labels import Labels, Points
from hmstunet.errors import InputError

type Frame = Literal["auto", "upright", "stored"]
type ProblemKind = Literal[
    "missing", "unreadable", "ambiguous", "misplaced", "orphaned", "outside", "duplicate", "other"
]
_FATAL = ("missing", "unreadable", "ambiguous", "misplaced")


@dataclass(frozen=True, eq=False)
class Sample:
    """A photo and every labelled head, even one outside it. Both are in the upright frame."""

    path: Path
    size: Size
    points: Points | None  # None where the labels are not published

    @property
    def heads(self) -> int:
        return 0 if self.points is None else len(self.points)

    @property
    def outside(self) -> int:
        return 0 if self.points is None else int((~inside(self.points, self.size)).sum())

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the photo wherever it is moved, from its length and its two ends."""
        length = self.path.stat().st_size
        with self.path.open("rb") as file:
            digest = hashlib.blake2b(b"%d" % length + file.read(1 << 16), digest_size=6)
            file.seek(max(length - (1 << 16), 0))
            digest.update(file.read())
        return digest.hexdigest()


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    message: str  # starts with the file's path
    split: str | None = None  # None if it concerns every split

    @property
    def fatal(self) -> bool:
        return self.kind in _FATAL


@dataclass
class Dataset:
    """What was found in a folder. Problems are collected, so that all can be listed at once."""

    root: Path
    name: str
    recipe: str
    frame: Frame = "auto"
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def is_public(self) -> bool:
        return self.recipe != "custom"

    def samples(self, split: str) -> list[Sample]:
        """The photos of a split, or of "all". Raises if anything keeps them from being used."""
        if split != "all" and split not in self.splits:
            names = ", ".join(dict.fromkeys([*self.splits, "all"]))
            raise InputError(f"{self.root}: has no split {split!r}, only {names}")
        if fatal := [problem for problem in self._problems(split) if problem.fatal]:
            more = f" (and {len(fatal) - 1} more: run `hmstunet check-data`)" if fatal[1:] else ""
            raise InputError(fatal[0].message + more)
        chosen = self.splits.values() if split == "all" else [self.splits[split]]
        samples = [sample for samples in chosen for sample in samples]
        if not samples:
            raise InputError(f"{self.root}: the split {split!r} has no photos")
        return samples

    def scoring_split(self, fold: int | None = None) -> str:
        """Where scores are reported: the fold, else test if it has labels, else val, else all."""
        for split in (f"fold{fold}", "test", "val"):
            if split in self.splits and all(s.points is not None for s in self.splits[split]):
                return split
        return "all"

    def warn(self, split: str = "all") -> None:
        """Show the first few problems of a split that stop nothing."""
        notes = [problem for problem in self._problems(split) if not problem.fatal]
        for problem in notes[:3]:
            log.warning(problem.message)
        if notes[3:]:
            log.warning(f"{len(notes) - 3} more warnings: run `hmstunet check-data` for all")

    def report(self, kind: ProblemKind, message: object, split: str | None = None) -> None:
        self.problems.append(Problem(kind, str(message), split))

    def add(self, split: str, photo: Path, labels: Labels | None, source: Path | None) -> None:
        """Add a photo with the labels read from `source`, or report why not."""
        samples = self.splits.setdefault(split, [])
        try:
            header = read_header(photo)
        except InputError as error:
            self.report("unreadable", error, split)
            return
        if labels is None:
            samples.append(Sample(photo, header.size, None))
            return
        points = self._upright_points(labels, header)
        if points is None:
            message = (
                f"{source}: {photo.name} has an EXIF rotation, and the points could be for either "
                "frame; pass --label-frame upright (as viewers show it) or stored (as without EXIF)"
            )
            self.report("ambiguous", message, split)
            return
        samples.append(Sample(photo, header.size, points))
        self._inspect(split, samples[-1], labels, source)

    def _problems(self, split: str) -> list[Problem]:
        return [p for p in self.problems if split == "all" or p.split in (split, None)]

    def _upright_points(self, labels: Labels, header: ImageHeader) -> Points | None:
        """The points on the upright photo, or None if nothing tells which frame they are in."""
        points, (size, orientation) = labels.points, header
        if orientation == 1 or not len(points) or self.frame == "upright":
            return points
        turned = _turn(points, header)
        if self.frame == "stored":
            return turned
        if labels.size == size:
            return points
        fit_upright, fit_stored = inside(points, size).mean(), inside(turned, size).mean()
        if max(fit_upright, fit_stored) == 1 > min(fit_upright, fit_stored) or (
            abs(fit_upright - fit_stored) > 0.05
        ):
            return points if fit_upright > fit_stored else turned
        # The public sets' own tools read photos without their EXIF rotation.
        return turned if self.is_public or (labels.size and labels.size_shows_frame) else None

    def _inspect(self, split: str, sample: Sample, labels: Labels, source: Path | None) -> None:
        """Report labels that do not seem to belong on their photo."""
        name, size = sample.path.name, "{} x {}".format(*sample.size)
        outside, heads = sample.outside, sample.heads
        if labels.size and sorted(labels.size) != sorted(sample.size):
            message = "was made for a {} x {} photo".format(*labels.size)
            self.report("misplaced", f"{source}: {message}, but {name} is {size}; resized?", split)
        elif outside > 0.1 * heads:
            message = (
                f"{source}: {outside} of {heads} points lie outside {name} ({size}); "
                "are x and y swapped, or was the photo resized?"
            )
            hopeless = outside >= 10 and outside > 0.25 * heads and not self.is_public
            self.report("misplaced" if hopeless else "outside", message, split)
        elif heads and min(sample.size) > 16 and _are_fractions(labels.points):
            message = "every coordinate is between 0 and 1; give pixels, not fractions of the size"
            self.report("misplaced", f"{source}: {message}", split)
        if labels.ignored:
            message = f"{labels.ignored} shapes on {name} are not counted as heads"
            self.report("other", f"{source}: {message}", split)


def inside(points: Points, size: Size) -> NDArray[np.bool_]:
    """Which points lie on the photo, its border included."""
    return np.asarray(((points >= 0) & (points <= size)).all(axis=1))


def _are_fractions(points: Points) -> bool:
    return bool(inside(points, (1, 1)).all() and (points % 1).any())


def _turn(points: Points, header: ImageHeader) -> Points:
    """Points on a photo's stored pixels, moved as its EXIF orientation moves the pixels."""
    (width, height), orientation = header
    x, y = points.T[::-1] if orientation >= 5 else points.T
    x = width - x if orientation in (2, 3, 6, 7) else x
    y = height - y if orientation in (3, 4, 7, 8) else y
    return np.stack([x, y], axis=1)
