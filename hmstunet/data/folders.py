"""Reads the photos in a user's own folder, with their labels."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hmstunet.data.dataset import Dataset, LabelOptions
from hmstunet.data.formats.source import Source, reading
from hmstunet.data.images import is_image
from hmstunet.data.labels import LABEL_SUFFIXES, read_marks
from hmstunet.data.marks import Marks, choose_classes
from hmstunet.data.pairing import PhotoIndex
from hmstunet.errors import InputError
from hmstunet.files import files_under
from hmstunet.outputs import is_result

# Notes, lists of classes and of photos, and the files beside Mall's labels.
_NOT_LABELS = re.compile(
    r"(readme|licen[cs]e|classes|labelmap)\b.*\.txt|(mall_feat|perspective_roi)\.mat", re.IGNORECASE
)
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:_data|[0-9]{4})?")


def read_own_folder(root: Path, options: LabelOptions) -> Dataset:
    """Photos at any depth. Folders called train, val and test are splits; else there is "all"."""
    dataset, split_of = Dataset(root, "labelled photos", "custom", options.frame), _splits(root)

    def on_repeat(folder: Path) -> None:
        dataset.leaves_out_marks = True

    files = files_under(root, role=lambda folder: split_of(folder / "file"), on_repeat=on_repeat)
    photos = [path for path in files if is_image(path) and not is_result(path)]
    if not photos:
        raise InputError(f"{root}: holds no photos")
    labels = _Labels(dataset, PhotoIndex(photos, split_of))
    for path in files:
        is_label = path.suffix.lower() in LABEL_SUFFIXES and not _NOT_LABELS.match(path.name)
        if is_label and "ImageSets" not in path.parts[len(root.parts) :]:
            labels.read(path)
    for error in labels.unpaired:
        dataset.report("orphaned", error)

    has_splits = any(map(split_of, photos))
    splits = {photo: split_of(photo) if has_splits else "all" for photo in photos}
    used = (marks for photo, found in labels.found.items() if splits[photo] for _, marks in found)
    names = set().union(*(marks.class_names() for marks in used))
    classes = choose_classes(root, names, options.classes)
    for photo, split in splits.items():
        if split is None:
            dataset.report(
                "orphaned", f"{photo}: is left out, being in none of train, val and test"
            )
        else:
            dataset.splits.setdefault(split, [])
            labels.add_to_split(photo, split, classes)
    samples = [sample for samples in dataset.splits.values() for sample in samples]
    if samples and labels.export and not any(sample.heads for sample in samples):
        dataset.report(
            "missing",
            f"{labels.export}: no photo has a head. An export may have dropped the marks, as "
            "CVAT's to COCO drops points; for photos that really show nobody, use empty .txt files",
        )
    return dataset


def _splits(root: Path) -> Callable[[Path], str | None]:
    @functools.cache
    def of_folders(folders: tuple[str, ...]) -> str | None:
        return next(
            (match[1] for name in folders if (match := _SPLIT.fullmatch(name.lower()))), None
        )

    return lambda path: of_folders(path.parts[len(root.parts) : -1])


class _Labels:
    """Collects what the label files say of each photo."""

    def __init__(self, dataset: Dataset, photos: PhotoIndex) -> None:
        self.dataset, self.photos = dataset, photos
        self.found: dict[Path, list[tuple[Path, Marks]]] = defaultdict(list)
        self.errors: dict[Path, InputError] = {}
        self.unpaired: list[InputError] = []
        self.class_lists: dict[Path, Any] = {}
        self.export: Path | None = (
            None  # a tool's export or a table for many photos, if one is used
        )

    def read(self, path: Path) -> None:
        namesakes = self.photos.namesakes(path)
        if not namesakes and is_result(path):
            return
        source = Source(path, not namesakes, root=self.dataset.root, class_lists=self.class_lists)
        try:
            entries = read_marks(source)
        except InputError as error:
            self.errors.update(dict.fromkeys(namesakes[:2], error))
            if not namesakes:
                self.unpaired.append(error)
            return
        for marks in entries:
            one_photos = namesakes and len(entries) == 1
            photos = namesakes if one_photos else self.photos.called(marks.photo, path)
            if len(photos) == 1:
                self.found[photos[0]].append((path, marks))
                if not one_photos or source.suffix in (".json", ".xml"):
                    self.export = self.export or path
            elif photos:
                self.dataset.report("ambiguous", f"{path}: fits both {photos[0]} and {photos[1]}")
            else:
                what = marks.photo or "a photo of its name"
                self.dataset.report("orphaned", f"{path}: labels {what}, which is not there")

    def add_to_split(self, photo: Path, split: str, classes: set[str]) -> None:
        report, found = self.dataset.report, self.found.get(photo, [])
        if photo in self.errors:
            return report("unreadable", self.errors[photo], split)
        if not found:
            message = f"has no labels; if it shows no people, add an empty {photo.stem}.txt"
            if self.unpaired:
                message = f"has no labels, unless they are in {self.unpaired[0]}"
            return report("missing", f"{photo}: {message}", split)
        (source, marks), *others = found
        if others and others[0][0] == source:
            message = f"has two entries for {photo.name}, as from two annotators; keep one"
            return report("ambiguous", f"{source}: {message}", split)
        if others:
            message = f"is labelled by both {source} and {others[0][0]}; keep one"
            return report("ambiguous", f"{photo}: {message}", split)
        if marks.fault:
            return report("ambiguous", f"{source}: {marks.fault}", split)
        try:
            with reading(source):
                labels = marks.heads(source, classes)
        except InputError as error:
            return report("unreadable", error, split)
        self.dataset.add(split, photo, labels, source)
