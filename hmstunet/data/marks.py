"""What label files mark on a photo, and the one rule for which marks are heads."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hmstunet.data.images import Size
from hmstunet.errors import InputError

type Points = NDArray[np.float32]  # [N, 2] as (x, y), in pixels from the top left corner

HEAD_CLASSES = ("head", "heads")
PERSON_CLASSES = ("person", "people", "pedestrian")


@dataclass
class Shapes:
    """One class's marks on one photo."""

    points: list[Any] = field(default_factory=list)
    centres: list[Any] = field(default_factory=list)  # of boxes, circles and ellipses
    others: int = 0  # lines, polygons and masks, which mark no single head
    unusable: int = 0  # crowd regions and empty boxes, which a format itself says are no head

    def __len__(self) -> int:
        return len(self.points) + len(self.centres) + self.others + self.unusable


@dataclass
class Marks:
    """What a file says about one photo, before a class has been chosen."""

    photo: str = ""  # the photo's name or path, if the file gives it
    size: Size | None = None  # the photo's size as the labelling tool saw it
    relative: bool = False  # coordinates are fractions of the photo's size
    # What is known of the tool and EXIF rotation.
    tool_turns_photos: bool = False  # it does, unless `size` says otherwise
    stored_size_is_proof: bool = False  # if `size` is the stored one, the points are stored too
    fault: str | None = None  # why these marks are ambiguous
    # By the class's name in lower case. Marks that have no class are under None.
    classes: dict[str | None, Shapes] = field(default_factory=lambda: defaultdict(Shapes))

    def of(self, name: object = None) -> Shapes:
        return self.classes[None if name is None else _spelled_plainly(str(name)) or None]

    def class_names(self) -> set[str]:
        """Those that could be heads."""
        return {name for name, s in self.classes.items() if name and (s.points or s.centres)}

    def heads(self, path: Path, classes: Collection[str]) -> "Labels":
        """The points of the chosen classes or, if there are none, the centres of their boxes.

        Next to points, a box is more likely a second mark of the same person than another person.
        """
        chosen = [
            s for name, s in self.classes.items() if name is None or name in classes or not classes
        ]
        heads = [p for s in chosen for p in s.points] or [c for s in chosen for c in s.centres]
        if not heads and any(s.others for s in chosen):
            photo = self.photo or "its photo"
            raise InputError(f"{path}: has shapes for {photo}, but no points or boxes")
        ignored = sum(map(len, self.classes.values())) - len(heads)
        return Labels(as_points(path, heads), self, ignored)


@dataclass(frozen=True)
class Labels:
    """A photo's heads, in the coordinates of the marks that they were taken from."""

    points: Points
    marks: Marks
    ignored: int = 0  # marks of other classes, and shapes that mark no single head


def _spelled_plainly(name: str) -> str:
    """Some tools have people type the class of each mark, so "Head." is the class "head"."""
    return unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()


def choose_classes(where: Path, names: Collection[str], wanted: str | None = None) -> set[str]:
    """The classes that are heads in a whole data set: `wanted`, else head, person or the only
    one."""
    listed = ", ".join(map(repr, sorted(names)[:20])) + ", ..." * (len(names) > 20)
    if wanted is not None and names:
        chosen: set[str] = set()
        for pattern in [wanted] if _spelled_plainly(wanted) in names else wanted.split(","):
            key = _spelled_plainly(pattern)
            if not (found := {name for name in names if name == key or fnmatchcase(name, key)}):
                raise InputError(f"{where}: has no class {pattern.strip()!r}, only {listed}")
            chosen |= found
        return chosen
    for synonyms in (HEAD_CLASSES, PERSON_CLASSES):
        if found := set(synonyms).intersection(names):
            return found
    if len(names) > 1:
        raise InputError(
            f"{where}: has the classes {listed}, and none is called head or person; "
            "name the ones to count with --label-class"
        )
    return set(names)


def head_of(points: Sequence[Any], names: Sequence[str]) -> Any:
    """Of one person's keypoints, the head's, or else the first: in COCO's order that is the
    nose."""
    return next(
        (p for p, name in zip(points, names, strict=True) if "head" in name.lower()), points[0]
    )


def centre(left: Any, top: Any, right: Any, bottom: Any) -> list[float]:
    return [(float(left) + float(right)) / 2, (float(top) + float(bottom)) / 2]


def size_of(width: Any, height: Any) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if all(size) else None


def as_points(path: Path, values: ArrayLike) -> Points:
    points = np.asarray(values, dtype=np.float32)
    if points.size == 0 or points.shape == (2,):
        points = points.reshape(-1, 2)
    if points.ndim != 2 or points.shape[1] != 2:
        raise InputError(f"{path}: expected points as an N x 2 array of x, y, got {points.shape}")
    if not np.isfinite(points).all():
        raise InputError(f"{path}: holds a coordinate that is missing or not finite")
    return points
