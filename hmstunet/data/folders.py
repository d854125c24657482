"""Pairs the photos in a user's own folder with their labels."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import numpy as np

from hmstunet.data.dataset import Dataset, Frame
from hmstunet.data.images import is_image
from hmstunet.data.labels import LABEL_SUFFIXES, Labels, read_labels
from hmstunet.errors import InputError
from hmstunet.files import files_under

_NOT_LABELS = re.compile(r"(readme|licen[cs]e|classes)\b.*\.txt", re.IGNORECASE)
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:_data|[0-9]{4})?")


def read_own_folder(root: Path, frame: Frame) -> Dataset:
    """Photos at any depth. Folders called train, val and test are splits; else there is "all"."""
    files = files_under(root)
    photos = list(filter(is_image, files))
    if not photos:
        raise InputError(f"{root}: holds no photos")
    dataset = Dataset(root, "labelled photos", "custom", frame)
    pairing = _Pairing(dataset, photos)
    for path in files:
        if path.suffix.lower() in LABEL_SUFFIXES and not _NOT_LABELS.match(path.name):
            pairing.read(path)

    has_splits = any(map(pairing.split_of, photos))
    for error in pairing.unpaired:
        dataset.report("orphaned", error)
    for photo in photos:
        split = pairing.split_of(photo) if has_splits else "all"
        if split is None:
            dataset.report(
                "orphaned", f"{photo}: is left out, being in none of train, val and test"
            )
            continue
        dataset.splits.setdefault(split, [])
        found = pairing.found.get(photo, [])
        if photo in pairing.errors:
            dataset.report("unreadable", pairing.errors[photo], split)
        elif not found:
            message = f"has no labels; if it shows no people, add an empty {photo.stem}.txt"
            if pairing.unpaired:
                message = f"has no labels, unless they are in {pairing.unpaired[0]}"
            dataset.report("missing", f"{photo}: {message}", split)
        elif len(found) > 1:
            message = f"is labelled by both {found[0][0]} and {found[1][0]}; keep one"
            dataset.report("ambiguous", f"{photo}: {message}", split)
        else:
            dataset.add(split, photo, found[0][1], found[0][0])
    return dataset


def _key(name: str) -> str:
    """A name as it compares across systems: macOS decomposes accents, Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


class _Pairing:
    """Finds the photo that each label file, or each entry of one, is about."""

    def __init__(self, dataset: Dataset, photos: list[Path]) -> None:
        self.dataset = dataset
        self.photo_folders = {photo.parent for photo in photos}
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for photo in photos:
            self.by_name[_key(photo.stem)].append(photo)
            self.by_name[_key(photo.name)].append(photo)
        self.found: dict[Path, list[tuple[Path, Labels]]] = defaultdict(list)
        self.errors: dict[Path, InputError] = {}
        self.unpaired: list[InputError] = []

    def split_of(self, path: Path) -> str | None:
        folders = path.parent.relative_to(self.dataset.root).parts
        return next(
            (match[1] for name in folders if (match := _SPLIT.fullmatch(name.lower()))), None
        )

    def read(self, source: Path) -> None:
        namesakes = self._namesakes(source)
        try:
            entries = read_labels(source, by_photo=not namesakes)
        except InputError as error:
            self.errors.update(dict.fromkeys(namesakes, error))
            if not namesakes:
                self.unpaired.append(error)
            return
        for labels in entries:
            if namesakes and len(entries) == 1:
                photos = namesakes
            else:
                photos = self._named(labels.photo, source)
            if len(photos) == 1:
                self._attach(photos[0], source, labels)
            elif photos:
                self.dataset.report("ambiguous", f"{source}: fits both {photos[0]} and {photos[1]}")
            else:
                what = labels.photo or "a photo of its name"
                self.dataset.report("orphaned", f"{source}: labels {what}, which is not there")

    def _attach(self, photo: Path, source: Path, labels: Labels) -> None:
        found = self.found[photo]
        if found and found[-1][0] == source and _key(found[-1][1].photo) == _key(labels.photo):
            points = np.concatenate([found.pop()[1].points, labels.points])  # one name, two cases
            labels = replace(labels, points=points)
        found.append((source, labels))

    def _namesakes(self, source: Path) -> list[Path]:
        """The photos that share a label file's stem: beside it, else in the nearest folder."""
        stem = _key(source.stem)
        photos = self.by_name.get(stem) or self.by_name.get(re.sub(r"^gt_|_ann$", "", stem), [])
        if source.parent in self.photo_folders:
            return [photo for photo in photos if photo.parent == source.parent]
        split = self.split_of(source)
        photos = [photo for photo in photos if split in (None, self.split_of(photo))]
        return _nearest(photos, source, source.parent.parts)

    def _named(self, name: str, source: Path) -> list[Path]:
        """The photos that a name or path inside a label file could mean."""
        path = PureWindowsPath(name)  # reads both kinds of slash
        photos = self.by_name.get(_key(path.name), [])
        if not photos and is_image(Path(path.name)):  # converted since it was labelled
            photos = self.by_name.get(_key(path.stem), [])
        return _nearest(photos, source, path.parent.parts)


def _nearest(photos: list[Path], source: Path, folders: tuple[str, ...]) -> list[Path]:
    """The photos whose folders end most like `folders`, and of those the nearest to `source`."""

    home = source.parent.parts

    def closeness(photo: Path) -> tuple[int, int, bool]:
        parts = photo.parent.parts
        return _shared(parts[::-1], folders[::-1]), _shared(parts, home), parts == home

    best = max(map(closeness, photos), default=None)
    return [photo for photo in photos if closeness(photo) == best]


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    """The length of the start that two paths have in common."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))
