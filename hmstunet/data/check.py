"""A full check of a data set: decodes every photo, finds copies across splits, draws the points."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from hmstunet.console import printable, track
from hmstunet.data.copies import SIDE, Thumbnails, find_copies, thumbnail
from hmstunet.data.dataset import Dataset, Sample
from hmstunet.data.images import open_image
from hmstunet.errors import InputError
from hmstunet.files import refuse_inside, replacing
from hmstunet.outputs import Outputs
from hmstunet.threads import prefetch


def check_dataset(dataset: Dataset, draw: Path | None = None) -> dict[str, Any]:
    """Totals for each split, and every problem. `draw` is a folder for photos with their points."""
    if draw:
        refuse_inside(draw, [dataset.root])
    outputs = Outputs(dataset.files() if draw else [])

    def inspect(sample: Sample) -> Thumbnails:
        image = open_image(sample.path)
        small = thumbnail(image)
        if draw and sample.points is not None:
            name = sample.path.relative_to(dataset.root)
            outputs.require(picture := draw / name.with_name(f"{name.name}.points.jpg"))
            _draw_points(image, sample, picture)
        return small

    photos = [(split, sample) for split, samples in dataset.splits.items() for sample in samples]
    jobs = prefetch(inspect, (sample for _, sample in photos), workers=min(os.cpu_count() or 1, 4))
    thumbnails = np.zeros((len(photos), SIDE, SIDE), np.uint8)
    for index, job in enumerate(track(jobs, "checking", len(photos))):
        try:
            thumbnails[index] = job.result()
        except InputError as error:
            dataset.report("unreadable", error, photos[index][0])
    _report_copies(dataset, photos, thumbnails)

    return {
        "name": dataset.name,
        "recipe": dataset.recipe,
        "splits": {
            split: {
                "images": len(samples),
                "points": sum(sample.heads for sample in samples),
                "outside": sum(sample.outside for sample in samples),
            }
            for split, samples in dataset.splits.items()
        },
        "outside": {str(sample.path): sample.outside for _, sample in photos if sample.outside},
        "problems": [
            {"kind": problem.kind, "fatal": problem.fatal, "message": problem.message}
            for problem in sorted(dataset.problems, key=lambda problem: not problem.fatal)
        ],
    }


def describe(report: dict[str, Any]) -> str:
    """`check_dataset`'s report, for people."""
    columns = ("images", "points", "outside")
    rows = dict(report["splits"])
    if len(rows) > 1:
        rows["total"] = {name: sum(row[name] for row in rows.values()) for name in columns}
    lines = [f"{report['name']} (recipe {report['recipe']})"]
    lines.append("split " + "".join(f"{name:>12}" for name in columns))
    for split, row in rows.items():
        lines.append(f"{split:<6}" + "".join(f"{row[name]:>12,}" for name in columns))
    if outside := sorted(report["outside"].items(), key=lambda item: -item[1]):
        lines.append("Points outside their photo count in scores, but are not trained on:")
        lines += [f"  {path}: {count}" for path, count in outside[:10]]
        lines += (
            [f"  and {len(outside) - 10} more photos, which --json lists"] if outside[10:] else []
        )
    for problem in report["problems"]:
        level = "error" if problem["fatal"] else "warning"
        lines.append(f"{level} ({problem['kind']}): {problem['message']}")
    return "\n".join(map(printable, lines))


def _report_copies(
    dataset: Dataset, photos: list[tuple[str, Sample]], thumbnails: Thumbnails
) -> None:
    """Report each photo that looks like one of an earlier split."""
    start = 0
    for samples in dataset.splits.values():
        for index, other in find_copies(
            thumbnails[start : start + len(samples)], thumbnails[:start]
        ):
            pair = (photos[other], photos[start + index])
            first, second = (f"{s.path} ({split}, {s.heads} heads)" for split, s in pair)
            dataset.report("duplicate", f"{first} looks the same as {second}")
        start += len(samples)


def _draw_points(image: Image.Image, sample: Sample, path: Path) -> None:
    pen, radius = ImageDraw.Draw(image), max(min(image.size) / 250, 2)
    for point in [] if sample.points is None else sample.points.tolist():
        pen.circle(point, radius, fill="red", outline="white")
    with replacing(path) as partial:
        image.save(partial, "JPEG", quality=90)
