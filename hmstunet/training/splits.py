"""Which photos train, which choose the best checkpoint, and which give the final score."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hmstunet.checkpoint import History
from hmstunet.console import log
from hmstunet.data.copies import without_copies
from hmstunet.data.dataset import Dataset, Sample
from hmstunet.data.layouts import FOLDS
from hmstunet.errors import InputError
from hmstunet.training.config import TrainConfig


@dataclass(frozen=True)
class Splits:
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]  # empty unless the run is to end with a test

    def summary(self, format_version: int = 2) -> str:
        """Changes when any photo or label that the run learns from does."""
        digest = hashlib.blake2b(digest_size=6)
        for sample in self.train + self.val:
            photo = sample.format_1_fingerprint if format_version == 1 else sample.fingerprint
            digest.update(photo.encode() + np.asarray(sample.points).tobytes())
        sizes = f"{len(self.train)} training and {len(self.val)} validation photos"
        return f"{sizes} ({digest.hexdigest()})"

    def as_divided_in(self, history: History) -> "Splits | None":
        """These photos, divided as a run divided them. None if they are not that run's."""
        photos, validated = self.train + self.val, set(history.validated_on)
        val = [sample for sample in photos if sample.is_among(validated)]
        train = [sample for sample in photos if not sample.is_among(validated)]
        known = validated | set(history.trained_on)
        if len({s.fingerprint for s in val}) != len(validated) or not all(
            s.is_among(known) for s in train
        ):
            return None
        unchanged = {s.fingerprint for s in val} == {s.fingerprint for s in self.val}
        return self if unchanged or not train else Splits(train, val, self.test)


def choose_splits(datasets: Sequence[Dataset], config: TrainConfig) -> Splits:
    if config.fold is not None and not any(map(_has_folds, datasets)):
        raise InputError(f"--fold is for UCF_CC_50, and {datasets[0].root} is not that data set")
    splits = Splits([], [], [])
    for dataset in datasets:
        train = _training_photos(dataset, config.fold)
        if config.drop_test_copies and "test" in dataset.splits:
            train = _without_test_copies(dataset, train)
        if config.validate_on == "test":
            splits.val.extend(_test_photos(dataset, config.fold))
        elif config.validate_on == "held-out" and "val" in dataset.splits:
            splits.val.extend(dataset.samples("val"))
        elif config.validate_on == "held-out":
            size = min(max(round(config.val_fraction * len(train)), 1), len(train) - 1)
            order = np.random.default_rng([config.seed, 2]).permutation(len(train))
            splits.val.extend(train[index] for index in sorted(order[:size]))
            train = [train[index] for index in sorted(order[size:])]
        splits.train.extend(train)
        if config.test:
            splits.test.extend(_test_photos(dataset, config.fold))
    held_out = {sample.fingerprint for sample in splits.val}
    if copies := sum(sample.fingerprint in held_out for sample in splits.train):
        log.warning(f"{copies} training photos are also validation photos: the score will flatter")
    return splits


def _has_folds(dataset: Dataset) -> bool:
    return dataset.recipe == "ucf-cc-50"


def _training_photos(dataset: Dataset, fold: int | None) -> list[Sample]:
    if not _has_folds(dataset):
        return dataset.samples("all" if "all" in dataset.splits else "train")
    if fold is None:
        log.info("training on all five folds; the paper's cross-validation is --fold all")
        return dataset.samples("all")
    names = [f"fold{other}" for other in FOLDS if other != fold]
    return [sample for name in names for sample in dataset.samples(name)]


def _without_test_copies(dataset: Dataset, train: list[Sample]) -> list[Sample]:
    kept = without_copies(train, dataset.splits["test"])
    if not kept:
        raise InputError(f"{dataset.root}: every training photo is also in the test split")
    remaining = set(kept)
    if names := [sample.path.name for sample in train if sample not in remaining]:
        log.info(f"leaving out training photos that are also test photos: {', '.join(names)}")
    return kept


def _test_photos(dataset: Dataset, fold: int | None) -> list[Sample]:
    split = dataset.scoring_split(fold)
    if split == "all":
        advice = "pass --fold" if _has_folds(dataset) else "drop --test and --validate-on test"
        raise InputError(f"{dataset.root}: has no test split; {advice}")
    return dataset.samples(split)
