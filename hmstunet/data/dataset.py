"""A data set: its labelled photos by split, and what is wrong with it."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hmstunet.console import log
from hmstunet.data.images import ImageHeader, Size, read_header
from hmstunet.data.marks import Labels, Points
from hmstunet.errors import InputError

type Frame = Literal["auto", "upright", "stored"]
type ProblemKind = Literal[
    "missing", "unreadable", "ambiguous", "misplaced", "orphaned", "outside", "duplicate", "other"
]
_FATAL = ("missing", "unreadable", "ambiguous", "misplaced")


@dataclass(frozen=True)
class LabelOptions:
    """What a user can say where the label files leave it open."""

    frame: Frame = "auto"
    classes: str | None = None  # the classes that are heads, as `choose_classes` takes them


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
        """Identifies the photo wherever it is moved, and changes with any of its bytes."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=8)).hexdigest()

    def is_among(self, fingerprints: Container[str]) -> bool:
        return self.fingerprint in fingerprints or self.format_1_fingerprint in fingerprints

    @cached_property
    def format_1_fingerprint(self) -> str:
        """What checkpoints and runs of format 1 hold: a hash of the length and the two ends."""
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
    # The splits that are a public data set's own, and not just in its layout.
    published: set[str] = field(default_factory=set)
    sources: set[Path] = field(default_factory=set)  # the label files
    leaves_out_marks: bool = False  # those of other classes, or of a folder that was reached twice

    def files(self) -> list[Path]:
        return [*self.sources, *(s.path for samples in self.splits.values() for s in samples)]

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
        self.sources.update(filter(None, [source]))
        self.leaves_out_marks |= labels.ignored > 0
        points = self._upright_points(labels, header, split)
        if points is None:
            message = (
                f"{source}: {photo.name} has an EXIF rotation, and the points could be for either "
                "frame; pass --label-frame upright (as viewers show it) or stored (as without EXIF)"
            )
            self.report("ambiguous", message, split)
            return
        samples.append(Sample(photo, header.size, points))
        self._inspect(split, samples[-1], labels, source, header)

    def _problems(self, split: str) -> list[Problem]:
        return [p for p in self.problems if split == "all" or p.split in (split, None)]

    def _upright_points(self, labels: Labels, header: ImageHeader, split: str) -> Points | None:
        """The points on the upright photo, or None if nothing tells which frame they are in."""
        marks, size = labels.marks, header.size
        stored_size = size[::-1] if header.orientation >= 5 else size
        points = labels.points * np.float32(size if marks.relative else 1)
        if header.orientation == 1 or not len(points) or self.frame == "upright":
            return points
        turned = _turn(labels.points * np.float32(stored_size if marks.relative else 1), header)
        if self.frame == "stored":
            return turned
        # After a half turn, a mirroring or a square's quarter turn, the size shows nothing.
        if marks.size in (size, None) and (
            marks.tool_turns_photos or marks.size == size != stored_size
        ):
            return points
        fit_upright, fit_stored = inside(points, size).mean(), inside(turned, size).mean()
        if max(fit_upright, fit_stored) == 1 > min(fit_upright, fit_stored) or (
            abs(fit_upright - fit_stored) > 0.05
        ):
            return points if fit_upright > fit_stored else turned
        # The public sets' own tools read photos without their EXIF rotation.
        proven = marks.stored_size_is_proof and marks.size == stored_size != size
        return turned if proven or split in self.published else None

    def _inspect(
        self, split: str, sample: Sample, labels: Labels, source: Path | None, header: ImageHeader
    ) -> None:
        """Report labels that do not seem to belong on their photo."""
        name, size = sample.path.name, "{} x {}".format(*sample.size)
        outside, heads, points = sample.outside, sample.heads, sample.points
        assert points is not None
        if labels.marks.size and sorted(labels.marks.size) != sorted(sample.size):
            message = "was made for a {} x {} photo".format(*labels.marks.size)
            self.report("misplaced", f"{source}: {message}, but {name} is {size}; resized?", split)
        elif outside > 0.1 * heads:
            message = (
                f"{source}: {outside} of {heads} points lie outside {name} ({size}); "
                "are x and y swapped, or was the photo resized?"
            )
            hopeless = outside >= 10 and outside > 0.25 * heads and split not in self.published
            self.report("misplaced" if hopeless else "outside", message, split)
        elif heads and min(sample.size) > 16 and _are_fractions(points):
            message = "every coordinate is between 0 and 1; give pixels, not fractions of the size"
            self.report("misplaced", f"{source}: {message}", split)
        elif heads and not labels.marks.relative and _are_in_units(points, header):
            message = (
                f"every point lies in the top left corner of {name} ({size}), as inches or "
                "centimetres would; give pixels (in ImageJ: Analyze, Set Scale, Remove Scale)"
            )
            self.report("misplaced", f"{source}: {message}", split)
        if labels.ignored:
            message = f"{labels.ignored} shapes on {name} are not counted as heads"
            self.report("other", f"{source}: {message}", split)


def inside(points: Points, size: Size) -> NDArray[np.bool_]:
    """Which points lie on the photo, its border included."""
    return np.asarray(((points >= 0) & (points <= size)).all(axis=1))


def _are_fractions(points: Points) -> bool:
    return bool(inside(points, (1, 1)).all() and (points % 1).any())


def _are_in_units(points: Points, header: ImageHeader) -> bool:
    """Whether the points would fit the photo in its own unit of length, or crowd into its
    corner."""
    shrunk = header.pixels_per_unit if header.pixels_per_unit >= 2 else 25 * (len(points) > 2)
    return bool(shrunk and (points % 1).any() and (points * shrunk <= header.size).all())


def _turn(points: Points, header: ImageHeader) -> Points:
    """Points on a photo's stored pixels, moved as its EXIF orientation moves the pixels."""
    (width, height), orientation = header.size, header.orientation
    x, y = points.T[::-1] if orientation >= 5 else points.T
    x = width - x if orientation in (2, 3, 6, 7) else x
    y = height - y if orientation in (3, 4, 7, 8) else y
    return np.stack([x, y], axis=1)
