"""Counts within named parts of the scene, from a LabelMe file or a mask.

A region's share of a density cell is the share of a small grid of probes in that cell which it
holds. A probe on the border between two regions belongs to exactly one, so regions that tile the
photo sum to its total.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hmstunet.data.formats.labelme import labelme_size
from hmstunet.data.formats.source import reading
from hmstunet.data.images import Size, is_image, open_image, open_upright
from hmstunet.errors import InputError
from hmstunet.inference.counter import Prediction

type Axis = NDArray[np.float64]
type Covers = Callable[[Axis, Axis], NDArray[np.bool_]]  # xs [w], ys [h] -> [h, w]

_PROBES = 4  # along each side of a cell
_MOST_COLOURS = 32


@dataclass(frozen=True)
class Region:
    source: Path
    size: Size | None  # of the picture that it was drawn on
    shapes: list[Covers]


class Regions:
    """`Regions(files)(prediction)` gives a count for each name."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.paths = list(paths)
        self.regions: dict[str, Region] = {}
        for path in paths:
            for name, region in _read_mask(path) if is_image(path) else _read_labelme(path):
                if name in self.regions:
                    raise InputError(
                        f"{path}: {self.regions[name].source} has a region {name!r} too"
                    )
                self.regions[name] = region
        self._grid: object = None  # what `_shares` is for; all frames of a video have the same
        self._shares: dict[str, NDArray[np.uint8]] = {}

    @property
    def names(self) -> list[str]:
        return list(self.regions)

    def __call__(self, prediction: Prediction) -> dict[str, float]:
        if (grid := (prediction.size, prediction.cell)) != self._grid:
            self._shares = {name: _probes_held(r, prediction) for name, r in self.regions.items()}
            self._grid = grid
        return {
            name: float((prediction.density * held).sum(dtype=np.float64)) / _PROBES**2
            for name, held in self._shares.items()
        }


def _probes_held(region: Region, prediction: Prediction) -> NDArray[np.uint8]:
    """How many probes of each cell lie in the region, which is scaled to the photo."""
    size = region.size or prediction.size
    if abs(size[0] * prediction.size[1] / prediction.size[0] - size[1]) > max(0.01 * size[1], 1):
        raise InputError(
            "is {} x {}, but the regions in {} were drawn on {} x {}".format(
                *prediction.size, region.source, *size
            )
        )
    rows, columns = prediction.density.shape
    axes = []
    for cells, cell, side, drawn in zip(
        (columns, rows), prediction.cell, prediction.size, size, strict=True
    ):
        edges = np.minimum(np.arange(cells + 1) * cell, side) * (drawn / side)
        probes = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(_PROBES) + 0.5) / _PROBES
        # A shape drawn to the photo's edge often stops at the last pixel's index, one short.
        axes.append(np.minimum(probes.ravel(), max(drawn - 1.001, 0)))
    held = np.zeros((rows * _PROBES, columns * _PROBES), bool)
    for covers in region.shapes:
        held |= covers(*axes)
    return np.asarray(held.reshape(rows, _PROBES, columns, _PROBES).sum((1, 3), dtype=np.uint8))


def _in_polygon(corners: Axis, xs: Axis, ys: Axis) -> NDArray[np.bool_]:
    """The even-odd rule: a probe is inside if an odd number of edges pass on its left."""
    flips = np.zeros((len(ys), len(xs) + 1), bool)
    for ends in zip(corners, np.roll(corners, 1, axis=0), strict=True):
        # From its top end, so that two regions round their common edge alike.
        (x0, y0), (x1, y1) = sorted(ends, key=lambda end: end[1])
        rows = np.flatnonzero((y0 <= ys) & (ys < y1))
        flips[rows, np.searchsorted(xs, x0 + (ys[rows] - y0) * (x1 - x0) / (y1 - y0))] ^= True
    return np.logical_xor.accumulate(flips[:, :-1], axis=1)


def _in_circle(centre_and_rim: Axis, xs: Axis, ys: Axis) -> NDArray[np.bool_]:
    centre, rim = centre_and_rim
    reach = np.square(rim - centre).sum() - np.square(ys - centre[1])
    return np.asarray(np.square(xs - centre[0]) < reach[:, None])


def _in_mask(values: NDArray[Any], value: int, xs: Axis, ys: Axis) -> NDArray[np.bool_]:
    return np.asarray(values[np.ix_(ys.astype(int), xs.astype(int))] == value)


def _read_labelme(path: Path) -> Iterator[tuple[str, Region]]:
    """Shapes with the same label make one region."""
    shapes: dict[str, list[Covers]] = {}
    with reading(path):
        content = json.loads(path.read_bytes())
        for shape in content["shapes"]:
            kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
            if kind in ("point", "points", "line", "linestrip"):  # these have no area
                continue
            if kind == "rectangle":
                (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
                points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
            elif kind not in ("polygon", "circle", "oriented_rectangle"):
                raise InputError(f"{path}: {shape['label']!r} is a {kind}; draw it as a polygon")
            enough = len(points) == 2 if kind == "circle" else len(points) >= 3
            if not (enough and points.shape[1] == 2 and np.isfinite(points).all()):
                raise InputError(f"{path}: the points of {shape['label']!r} make no {kind}")
            covers = partial(_in_circle if kind == "circle" else _in_polygon, points)
            shapes.setdefault(str(shape["label"]), []).append(covers)
        size = labelme_size(content)
    if not shapes:
        raise InputError(f"{path}: has no polygon, rectangle or circle")
    for name, parts in shapes.items():
        yield name, Region(path, size, parts)


def _are_shades(values: NDArray[Any], found: NDArray[Any]) -> bool:
    """Whether most values only ever fringe another. A region, however small, is flat or alone."""
    corner, others = values[:-1, :-1], (values[1:, :-1], values[:-1, 1:], values[1:, 1:])
    flat = np.logical_and.reduce([corner == other for other in others])
    touching = [(corner != other) & (corner != 0) & (other != 0) for other in others]
    pairs = zip(touching, others, strict=True)
    fringes = np.concatenate([side[where] for where, other in pairs for side in (corner, other)])
    return 2 * len(np.setdiff1d(fringes, corner[flat])) >= len(found) - 1


def _read_mask(path: Path) -> Iterator[tuple[str, Region]]:
    """Black or transparent is outside, and every other value or colour is a region."""
    image = open_upright(path)
    if image.mode in ("1", "L", "I", "I;16") and not image.has_transparency_data:
        values, name = np.asarray(image).astype(np.int32), "{}"
    else:
        rgba = np.asarray(image.convert("RGBA"))
        values = (rgba[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)) * (rgba[..., 3] > 127)
        name = "#{:06x}"
    found = np.unique(values)
    # JPEG and soft brushes leave many shades, each on a few pixels, around a white region.
    if len(found) > _MOST_COLOURS or (len(found) > 2 and _are_shades(values, found)):
        grey = np.asarray(open_image(path).convert("L")) * (values > 0)
        if ((grey > 32) & (grey < 224)).mean() < 0.05 and (
            (grey >= 224).sum() > (grey > 32).sum() / 2
        ):
            values, found = (grey > 127).astype(values.dtype), np.array([1], found.dtype)
        elif len(found) > _MOST_COLOURS:
            raise InputError(
                f"{path}: has {len(found)} colours; a mask is white on black, or a PNG with "
                f"up to {_MOST_COLOURS} flat colours"
            )
    found = found[found != 0]
    if not len(found):
        raise InputError(f"{path}: is all black, so it marks no region")
    for value in found.tolist():
        label = path.stem if len(found) == 1 else f"{path.stem}:{name.format(value)}"
        yield label, Region(path, image.size, [partial(_in_mask, values, value)])
