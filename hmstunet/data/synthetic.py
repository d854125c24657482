"""Drawn scenes: crowds for trying the pipeline with no data, and backdrops with nobody."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hmstunet.data.images import Pixels, Size
from hmstunet.data.marks import Points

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


def draw_backdrop(rng: np.random.Generator, size: Size) -> Pixels:
    """A wall or a sky of any colour: flat, shaded or mottled, and smooth or grainy."""
    colour = rng.uniform(-50, 305, 3 if rng.random() < 0.7 else 1)  # often a pure black or white
    patches = rng.choice([1, 2, 4, 12], 2)
    shades = colour + rng.normal(0, rng.uniform(0, 30), (*patches, 1)) + np.zeros(3)
    smooth = Image.fromarray(shades.clip(0, 255).astype(np.uint8))
    pixels = np.asarray(smooth.resize(size, Image.Resampling.BICUBIC))
    grain = rng.normal(0, max(rng.uniform(-8, 8), 0), (size[1], size[0], 1))
    return np.asarray((pixels + grain).clip(0, 255), np.uint8)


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
