"""Drawn crowds, for trying the whole pipeline with no data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hmstunet.data.images import Size
from hmstunet.data.labels import Points

_SKIN = [(241, 194, 160), (224, 172, 125), (176, 124, 84), (120, 80, 55)]


def draw_crowd(rng: np.random.Generator, size: Size, people: int) -> tuple[Image.Image, Points]:
    """People in a few clusters on mottled ground, larger towards the bottom, and their heads."""
    ground = rng.integers(70, 170, 3) + rng.integers(-25, 25, (6, 6, 3))
    image = Image.fromarray(ground.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    centres = rng.uniform(0.15, 0.85, (3, 2))
    places = centres[rng.integers(3, size=people)] + rng.normal(0, 0.17, (people, 2))
    points = (0.02 + 0.96 * (places % 1)) * size
    points = points[np.argsort(points[:, 1])]  # the nearer hide the farther

    pen = ImageDraw.Draw(image)
    for x, y in points.tolist():
        radius = 2 + 2 * y / size[1]
        body = (x - 1.5 * radius, y + 0.8 * radius, x + 1.5 * radius, y + 4.5 * radius)
        pen.rounded_rectangle(body, radius, fill=tuple(rng.integers(20, 236, 3).tolist()))
        pen.circle((x, y), radius, fill=_SKIN[rng.integers(len(_SKIN))])
        pen.chord((x - radius, y - radius, x + radius, y + radius), 195, 345, fill=(35, 28, 24))
    return image, points.astype(np.float32)


def write_crowds(
    folder: Path, count: int, *, size: Size = (256, 192), most_people: int = 160, seed: int = 0
) -> None:
    """Write `count` photos, each with a CSV of its heads beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        image, points = draw_crowd(rng, size, int(rng.integers(1, most_people + 1)))
        image.save(folder / f"crowd_{index}.png")
        np.savetxt(folder / f"crowd_{index}.csv", points, "%.2f", ",", header="x,y", comments="")
