"""Finds the photo that a label file, or an entry in one, is about."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from hmstunet.data.images import is_image
from hmstunet.files import name_key

type Folders = tuple[str, ...]
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts it before each file's name


class _Namesakes:
    """Photos of one name, indexed by their folders, so that a search does not visit them all."""

    def __init__(self, photos: list[Path]) -> None:
        self.photos = photos
        self._groups: dict[tuple[bool, int], dict[Folders, _Namesakes]] = {}

    def nearest(self, folders: Folders, home: Folders) -> list[Path]:
        """Those whose folders end most like `folders`, and of those the nearest to `home`."""
        alike = self._most_shared(folders[::-1], backwards=True)
        return alike.within.get(home) or alike._most_shared(home, backwards=False).photos

    @cached_property
    def within(self) -> dict[Folders, list[Path]]:
        return _grouped(self.photos, lambda photo: photo.parts[:-1])

    def _most_shared(self, folders: Folders, *, backwards: bool) -> "_Namesakes":
        for length in range(len(folders) if len(self.photos) > 1 else 0, 0, -1):
            if (backwards, length) not in self._groups:

                def key(photo: Path, length: int = length) -> Folders:
                    return (photo.parts[-2::-1] if backwards else photo.parts[:-1])[:length]

                groups = _grouped(self.photos, key).items()
                self._groups[backwards, length] = {key: _Namesakes(group) for key, group in groups}
            if found := self._groups[backwards, length].get(folders[:length]):
                return found
        return self


def _grouped(photos: Sequence[Path], key: Callable[[Path], Folders]) -> dict[Folders, list[Path]]:
    groups = defaultdict(list)
    for photo in photos:
        groups[key(photo)].append(photo)
    return groups


class PhotoIndex:
    def __init__(self, photos: Sequence[Path], split_of: Callable[[Path], str | None]) -> None:
        self.split_of = split_of
        self.folders = {photo.parts[:-1] for photo in photos}
        # By name or stem, and by split; under None are those of every split.
        named: dict[tuple[str, str | None], list[Path]] = defaultdict(list)
        for photo in photos:
            for split in {None, split_of(photo)}:
                named[name_key(photo.stem), split].append(photo)
                named[name_key(photo.name), split].append(photo)
        self.named = {key: _Namesakes(group) for key, group in named.items()}

    def namesakes(self, source: Path) -> list[Path]:
        """The photos that share a label file's stem: beside it, else in the nearest folder."""
        stem, home = name_key(source.stem), source.parts[:-1]
        if (stem, None) not in self.named:
            stem = re.sub(r"^gt_|_ann$", "", stem)
        if home in self.folders:
            return found.within.get(home, []) if (found := self.named.get((stem, None))) else []
        found = self.named.get((stem, self.split_of(source)))
        return found.nearest(home, home) if found else []

    def called(self, name: str, source: Path) -> list[Path]:
        """The photos that a name or path inside a label file could mean."""
        path = PureWindowsPath(name)  # reads both kinds of slash
        names = [path.name, _UPLOAD_PREFIX.sub("", path.name)]
        if is_image(Path(path.name)):  # it may have been converted since it was labelled
            names += [Path(each).stem for each in names]
        for each in names:
            if found := self.named.get((name_key(each), None)):
                return found.nearest(path.parent.parts, source.parts[:-1])
        return []
