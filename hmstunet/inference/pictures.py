"""Heat maps and plots. matplotlib is imported where it is used, since that takes a while."""

import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from hmstunet.data.images import Resize
from hmstunet.errors import InputError
from hmstunet.files import replacing
from hmstunet.inference.counter import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
_FAINTEST_PEAK = 0.1  # people per cell; without a floor, an empty scene would show its noise
_OPACITY = [min(3 * level, 190) for level in range(256)]


def heat_map(photo: Image.Image, prediction: Prediction, longest: int = 4096) -> Image.Image:
    """The density over its photo, with the count in a corner, at most `longest` px long.

    `photo` is RGB, and may have been resized.
    """
    size = Resize(long_side=min(longest, max(prediction.size)))(prediction.size)
    picture = photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    density = prediction.density
    peak = max(float(np.quantile(density, 0.999)), _FAINTEST_PEAK)
    cells = Image.fromarray((255 * (density / peak).clip(0, 1)).astype(np.uint8))
    # The last row and column of cells reach past the photo's edge.
    right, bottom = np.minimum(np.divide(prediction.size, prediction.cell), cells.size)
    levels = cells.resize(size, Image.Resampling.BILINEAR, (0, 0, right, bottom))
    opacity = levels.point(_OPACITY)
    levels.putpalette(_palette())
    picture.paste(levels.convert("RGB"), mask=opacity)
    return with_caption(picture, f"count {prediction.count:,.0f}")


def with_caption(picture: Image.Image, text: str) -> Image.Image:
    """Write in a picture's corner, unless that would hide much of it."""
    if min(picture.size) >= 96:
        height = max(min(picture.size) // 24, 14)
        ImageDraw.Draw(picture).text(
            (height // 2, height // 3), text, font_size=height, stroke_width=2, stroke_fill="black"
        )
    return picture


@cache
def _palette() -> bytes:
    from matplotlib import colormaps

    return bytes(colormaps["turbo"](np.arange(256), bytes=True)[:, :3].tobytes())


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{path}: a plot's name must end in one of {', '.join(PLOT_SUFFIXES)}")


def plot_scores(path: Path, true: ArrayLike, predicted: ArrayLike, title: str) -> None:
    """Predicted against true counts."""
    figure, axes = _figure((5.5, 5.5), title, "true count", "predicted count")
    limit = 1.05 * float(np.append(np.append(true, predicted), 1).max())
    axes.plot([0, limit], [0, limit], color="grey", linewidth=1)
    axes.scatter(true, predicted, s=14, alpha=0.7)
    axes.set(xlim=(0, limit), ylim=(0, limit), aspect="equal")
    _save(figure, path)


def plot_over_time(path: Path, times: ArrayLike, counts: dict[str, ArrayLike], title: str) -> None:
    """One line for each series of counts."""
    figure, axes = _figure((8, 4), title, "time (s)", "people")
    marker = "o" if np.size(times) < 50 else ""
    lines = [axes.plot(times, series, marker=marker, markersize=3)[0] for series in counts.values()]
    axes.set_ylim(bottom=0)
    if len(counts) > 1:
        for label in axes.legend(lines, list(counts)).get_texts():
            label.set_parse_math(False)
    _save(figure, path)


def _figure(size: tuple[float, float], title: str, x: str, y: str) -> "tuple[Figure, Axes]":
    from matplotlib.figure import Figure

    figure = Figure(size, dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title.encode(errors="replace").decode(), fontsize="medium", parse_math=False)
    axes.grid(alpha=0.3)
    return figure, axes


def _save(figure: "Figure", path: Path) -> None:
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(partial, format=path.suffix[1:].lower())
