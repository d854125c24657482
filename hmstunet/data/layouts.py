"""Recognises the public data sets in their folders, as downloaded."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from hmstunet.data.dataset import Dataset, Frame, LabelOptions
from hmstunet.data.folders import read_own_folder
from hmstunet.data.images import is_image
from hmstunet.data.labels import read_labels
from hmstunet.data.tables import read_lines
from hmstunet.errors import InputError
from hmstunet.files import files_under
from hmstunet.outputs import is_result

FOLDS = (1, 2, 3, 4, 5)
_PUBLISHED_IMAGES = {
    "sha": {"train": 300, "test": 182},
    "shb": {"train": 400, "test": 316},
    "ucf-cc-50": {f"fold{fold}": 10 for fold in FOLDS},
    "qnrf": {"train": 1201, "test": 334},
    "nwpu": {"train": 3109, "val": 500, "test": 1500},
    "jhu": {"train": 2272, "val": 500, "test": 1600},
}
_Reader = Callable[[Path, Frame], Dataset]


def open_dataset(root: Path, frame: Frame = "auto", classes: str | None = None) -> Dataset:
    """Read the labels and the photos' headers in a public data set, or in a folder of your own."""
    if not root.is_dir():
        raise InputError(f"{root}: {'is not a folder' if root.exists() else 'no such folder'}")
    reader = _recognise(root)
    if reader is None:
        # An archive often unpacks into one more folder.
        folders = sorted(path for path in root.iterdir() if path.is_dir())
        nested = [folder for folder in folders if _recognise(folder)]
        if len(nested) > 1:
            names = ", ".join(map(str, nested))
            raise InputError(f"{root}: holds several data sets; name one of {names}")
        if nested and all(nested[0] in path.parents for path in _photos(root)):
            return open_dataset(nested[0], frame, classes)
        return read_own_folder(root, LabelOptions(frame, classes))
    dataset = reader(root, frame)
    for split, published in _PUBLISHED_IMAGES[dataset.recipe].items():
        if (found := len(dataset.splits.get(split, []))) != published:
            message = f"{split} has {found} usable photos, where {dataset.name} has {published}"
            dataset.report("other", f"{root}: {message}", split)
    return dataset


def _recognise(root: Path) -> _Reader | None:
    def has(pattern: str) -> bool:
        return any(root.glob(pattern))

    if has("t*_data/ground[-_]truth/GT_*.mat"):
        return _read_shanghaitech
    if has("Train/img_*_ann.mat") or has("Test/img_*_ann.mat"):
        return _read_qnrf
    nwpu_labels = has("mats") or (has("jsons") and has("images*"))
    if nwpu_labels and any(has(f"{split}.txt") for split in _PUBLISHED_IMAGES["nwpu"]):
        return _read_nwpu
    if any(has(f"{split}/gt/[0-9]*.txt") for split in _PUBLISHED_IMAGES["jhu"]):
        return _read_jhu
    numbered = sum((root / f"{number}_ann.mat").exists() for number in range(1, 51))
    if not has("51_ann.mat") and (numbered >= 45 or (numbered and "cc_50" in root.name.lower())):
        return _read_ucf_cc_50
    return None


def _photos(folder: Path) -> list[Path]:
    files = files_under(folder) if folder.is_dir() else []
    return [path for path in files if is_image(path) and not is_result(path)]


def _add_photos(
    dataset: Dataset, split: str, photos: Iterable[Path], labels: Path, name: str, columns: int = 2
) -> set[Path]:
    """Add photos whose label file is `labels / name.format(stem)`. Returns those files."""
    sources = set()
    for photo in photos:
        sources.add(source := labels / name.format(photo.stem))
        if not source.exists():
            dataset.report("missing", f"{photo}: has no label file {source}", split)
            continue
        try:
            dataset.add(split, photo, read_labels(source, columns=columns)[0], source)
        except InputError as error:
            dataset.report("unreadable", error, split)
    return sources


def _note_size(dataset: Dataset, split: str, photos: int) -> None:
    """A split of about the published size is the public one. Anything else only shares its
    layout."""
    if 0.9 <= photos / _PUBLISHED_IMAGES[dataset.recipe][split] <= 1:
        dataset.published.add(split)


def _report_orphans(dataset: Dataset, labels: Path, name: str, used: set[Path]) -> None:
    for source in sorted(set(labels.glob(name.format("[!.]*"))) - used):
        dataset.report("orphaned", f"{source}: labels a photo that is not there")


def _add_split(
    dataset: Dataset, split: str, photos: Path, labels: Path, name: str, columns: int = 2
) -> None:
    if photos.is_dir():
        dataset.splits[split] = []
    found = _photos(photos)
    _note_size(dataset, split, len(found))
    used = _add_photos(dataset, split, found, labels, name, columns)
    _report_orphans(dataset, labels, name, used)


def _read_shanghaitech(root: Path, frame: Frame) -> Dataset:
    dataset = Dataset(root, "ShanghaiTech A", "sha", frame)
    part = re.search(r"part.?([ab])(?![a-z])", root.resolve().name.lower())
    for split in ("train", "test"):
        folder = root / f"{split}_data"
        labels = next(folder.glob("ground[-_]truth"), folder / "ground_truth")
        _add_split(dataset, split, folder / "images", labels, "GT_{}.mat")
    sizes = {sample.size for samples in dataset.splits.values() for sample in samples}
    if part[1] == "b" if part else sizes == {(1024, 768)}:
        dataset.name, dataset.recipe = "ShanghaiTech B", "shb"
    return dataset


def _read_ucf_cc_50(root: Path, frame: Frame) -> Dataset:
    dataset = Dataset(root, "UCF_CC_50", "ucf-cc-50", frame)
    dataset.published.update(_PUBLISHED_IMAGES["ucf-cc-50"])
    used = set()
    for photo in _photos(root):
        if photo.stem.isdecimal() and 1 <= int(photo.stem) <= 50:
            split = f"fold{(int(photo.stem) + 9) // 10}"
            dataset.splits.setdefault(split, [])
            used |= _add_photos(dataset, split, [photo], root, "{}_ann.mat")
        else:
            dataset.report("orphaned", f"{photo}: is in no fold, which hold photos 1 to 50")
    _report_orphans(dataset, root, "{}_ann.mat", used)
    return dataset


def _read_qnrf(root: Path, frame: Frame) -> Dataset:
    dataset = Dataset(root, "UCF-QNRF", "qnrf", frame)
    for split in ("train", "test"):
        folder = root / split.title()
        _add_split(dataset, split, folder, folder, "{}_ann.mat")
    return dataset


def _read_jhu(root: Path, frame: Frame) -> Dataset:
    dataset = Dataset(root, "JHU-Crowd++", "jhu", frame)
    for split in ("train", "val", "test"):
        _add_split(dataset, split, root / split / "images", root / split / "gt", "{}.txt", 6)
    return dataset


def _read_nwpu(root: Path, frame: Frame) -> Dataset:
    dataset = Dataset(root, "NWPU-Crowd", "nwpu", frame)
    # The photos come as five archives, images_part1 to images_part5.
    photos = {photo.stem: photo for folder in root.glob("images*") for photo in _photos(folder)}
    labels, name = (
        (root / "mats", "{}.mat") if (root / "mats").is_dir() else (root / "jsons", "{}.json")
    )
    used, listed = set(), set()
    for split in ("train", "val", "test"):
        if not (listing := root / f"{split}.txt").exists():
            continue
        dataset.splits[split] = []
        stems = [line.split()[0] for line in read_lines(listing) if line.strip()]
        _note_size(dataset, split, len(stems))
        for stem in stems:
            if stem in listed:
                dataset.report("ambiguous", f"{listing}: lists {stem} a second time", split)
            elif stem not in photos:
                dataset.report("missing", f"{listing}: lists {stem}, which has no photo", split)
            elif split == "test":
                dataset.add(split, photos[stem], None, None)
            else:
                used |= _add_photos(dataset, split, [photos[stem]], labels, name)
            listed.add(stem)
    for stem in sorted(photos.keys() - listed):
        dataset.report("orphaned", f"{photos[stem]}: is in none of the split lists")
    _report_orphans(dataset, labels, name, used)
    return dataset
