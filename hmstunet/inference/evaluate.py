"""MAE and RMSE over labelled photos (eq. 13 and 14), and the files that show them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hmstunet.checkpoint import History
from hmstunet.console import log, track
from hmstunet.data.dataset import Dataset, Sample
from hmstunet.devices import World
from hmstunet.errors import InputError
from hmstunet.files import csv_rows, replacing
from hmstunet.inference.counter import CrowdCounter
from hmstunet.threads import prefetch


@dataclass(frozen=True, eq=False)
class Scores:
    """Predicted counts. As in published scores, the truth includes heads outside the photo."""

    samples: Sequence[Sample]
    predicted: NDArray[np.float64]

    @classmethod
    def from_shards(cls, samples: Sequence[Sample], shards: list[list[float]]) -> "Scores":
        """Process r of n counted `samples[r::n]`."""
        predicted = np.empty(len(samples))
        for rank, counts in enumerate(shards):
            predicted[rank :: len(shards)] = counts
        return cls(samples, predicted)

    @property
    def true(self) -> NDArray[np.int64]:
        return np.array([sample.heads for sample in self.samples])

    @property
    def mae(self) -> float:
        return float(np.abs(self.predicted - self.true).mean())

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.square(self.predicted - self.true).mean()))

    def summary(self, history: History) -> dict[str, Any]:
        """The score, with a note if the checkpoint has seen the photos."""
        if not is_labelled(self.samples):
            return {"images": len(self.samples), "mae": None, "rmse": None}
        summary: dict[str, Any] = {"images": len(self.samples), "mae": self.mae, "rmse": self.rmse}
        seen = {
            "chose this checkpoint": history.chosen_on,
            "trained this checkpoint": history.trained_on,
        }
        notes = []
        for role, fingerprints in seen.items():
            known = set(fingerprints)
            if count := sum(sample.is_among(known) for sample in self.samples):
                notes.append(f"{count} of these photos {role}")
        return summary | ({"note": "not held out: " + ", and ".join(notes)} if notes else {})

    def write_csv(self, path: Path) -> None:
        with replacing(path) as partial, csv_rows(partial) as write_row:
            write_row("path", "true", "predicted", "error")
            for sample, count in zip(self.samples, self.predicted.tolist(), strict=True):
                if sample.points is None:
                    write_row(sample.path, "", count, "")
                else:
                    write_row(sample.path, sample.heads, count, count - sample.heads)

    def write_submission(self, path: Path) -> None:
        """The file that NWPU-Crowd's benchmark takes: a photo's id and its count on each line."""
        pairs = zip(self.samples, self.predicted, strict=True)
        with replacing(path) as partial:
            lines = (f"{sample.path.stem} {count:.4f}\n" for sample, count in pairs)
            partial.write_text("".join(lines), encoding="utf-8")


def is_labelled(samples: Sequence[Sample]) -> bool:
    return all(sample.points is not None for sample in samples)


def samples_to_score(dataset: Dataset, split: str, history: History) -> list[Sample]:
    """A split's photos. Where the data has no "val", that is the slice which the run held out."""
    if split != "val" or split in dataset.splits:
        return dataset.samples(split)
    held_out = set(history.validated_on)
    samples = [sample for sample in dataset.samples("all") if sample.is_among(held_out)]
    if not samples:
        raise InputError(f"{dataset.root}: has no split 'val', and did not validate these weights")
    return samples


def count_samples(counter: CrowdCounter, samples: Sequence[Sample]) -> Iterator[float]:
    """Each photo's count. The next photo is decoded meanwhile."""
    for photo in prefetch(counter.prepare, (sample.path for sample in samples)):
        yield counter.count(photo.result()).count


def evaluate(
    counter: CrowdCounter, samples: Sequence[Sample], world: World | None = None
) -> Scores:
    """Count every photo once, sharing them out among the processes."""
    world = world or World()
    shard = samples[world.rank :: world.size]
    counts = list(track(count_samples(counter, shard), "evaluating", len(shard)))
    scores = Scores.from_shards(samples, world.gather(counts))
    if scores.true.any() and not scores.predicted.any():
        log.warning("every density map is all zeros; the likely cause is too high a training --lr")
    return scores
