"""Counts the photos and videos that a user names, and writes what `--out` asks for."""

import csv
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hmstunet.console import log, printable, track
from hmstunet.data.images import is_image
from hmstunet.errors import InputError, is_out_of_memory
from hmstunet.files import csv_rows, files_under, replacing
from hmstunet.inference.counter import CrowdCounter, Prediction, Prepared
from hmstunet.inference.pictures import heat_map, plot_over_time
from hmstunet.inference.regions import Regions
from hmstunet.inference.video import Video, is_video
from hmstunet.outputs import PHOTO_RESULTS, VIDEO_RESULTS, Outputs
from hmstunet.threads import prefetch


@dataclass
class Predictor:
    """Calls `emit` with each count. A file that cannot be counted is named, and the rest go on."""

    counter: CrowdCounter
    emit: Callable[[dict[str, Any]], None]
    regions: Regions = field(default_factory=Regions)
    out: Path | None = None
    every: float = 0.0
    heatmap_video: bool = False
    other_inputs: Sequence[Path] = ()  # such as the weights
    failures: int = field(default=0, init=False)

    def run(self, paths: Sequence[Path]) -> None:
        files = [file for path in dict.fromkeys(paths) for file in self._expand(path)]
        names = Outputs([*files, *self.regions.paths, *self.other_inputs]) if self.out else None
        if photos := [file for file in files if not is_video(file)]:
            self._count_photos(photos, names)
        for file in filter(is_video, files):
            try:
                self._count_video(file, names)
            except InputError as error:
                self._fail(error if str(file) in str(error) else f"{file}: {error}")
            except MemoryError:
                self._fail(f"{file}: is too large for the memory that is free")

    def _claim(self, names: Outputs, stem: str, suffixes: Sequence[str]) -> list[Path]:
        assert self.out is not None
        return names.claim(self.out, stem, suffixes)

    def _fail(self, message: object) -> None:
        log.error(message)
        self.failures += 1

    def _expand(self, path: Path) -> list[Path]:
        """A file, or a folder's photos and videos without masks and earlier results."""
        if not path.exists():
            self._fail(f"{path}: no such file or folder")
            return []
        if not path.is_dir():
            return [path]
        masks = {mask.resolve() for mask in self.regions.paths}
        files = [
            file
            for file in files_under(path)
            if (is_image(file) or is_video(file))
            and not file.name.endswith(PHOTO_RESULTS + VIDEO_RESULTS)
            and not (masks and file.resolve() in masks)
        ]
        if not files:
            self._fail(f"{path}: holds no photos or videos")
        return files

    def _count(self, path: Path, photo: Prepared) -> tuple[Prediction, dict[str, float]]:
        try:
            prediction = self.counter.count(photo)
            return prediction, self.regions(prediction)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise InputError(f"{path}: out of memory; try a smaller --tile") from error
            raise

    def _emit(self, path: Path, count: float, regions: dict[str, float], **where: float) -> None:
        result = {"path": str(path), **where, "count": count}
        self.emit(result | {"regions": regions} if regions else result)

    def _count_photos(self, paths: list[Path], names: Outputs | None) -> None:
        with ExitStack() as stack:
            if names:
                write_row = stack.enter_context(csv_rows(*self._claim(names, "counts", [".csv"])))
                write_row("path", "count", *self._region_columns(), "heatmap")
            jobs = zip(paths, prefetch(self.counter.prepare, paths), strict=True)
            for path, job in track(jobs, "counting", len(paths)):
                try:
                    prediction, regions = self._count(path, photo := job.result())
                    if names:
                        picture, density = self._claim(names, path.stem, PHOTO_RESULTS)
                        _save_photo_results(picture, density, photo, prediction)
                except InputError as error:
                    self._fail(error)
                    continue
                except MemoryError:
                    self._fail(f"{path}: is too large for the memory that is free")
                    continue
                if names:
                    write_row(path, prediction.count, *regions.values(), picture.name)
                self._emit(path, prediction.count, regions)

    def _region_columns(self) -> list[str]:
        reserved = ("path", "frame", "time", "count", "heatmap")
        return [f"region {name}" if name in reserved else name for name in self.regions.names]

    def _count_video(self, path: Path, names: Outputs | None) -> None:
        with ExitStack() as stack:
            video = stack.enter_context(Video(path))
            if names:
                table, plot, movie = self._claim(names, path.stem, VIDEO_RESULTS)
                stack.callback(self._plot, table, plot, path.name)  # also when interrupted
                write_row = stack.enter_context(csv_rows(table))
                write_row("frame", "time", "count", *self._region_columns())
                write_frame = stack.enter_context(video.writer(movie, self.every))
            frames = prefetch(
                lambda frame: (frame, self.counter.prepare(frame.pixels)), video.frames(self.every)
            )
            for job in track(frames, printable(path.name), video.samples(self.every)):
                frame, photo = job.result()
                prediction, regions = self._count(path, photo)
                if names:
                    write_row(frame.number, frame.time, prediction.count, *regions.values())
                    if self.heatmap_video:
                        write_frame(heat_map(Image.fromarray(frame.pixels), prediction))
                self._emit(path, prediction.count, regions, frame=frame.number, time=frame.time)
            video.check_complete()

    def _plot(self, table: Path, plot: Path, title: str) -> None:
        """Plot from the table on disk, so that no row is held while the video is counted."""
        with table.open(encoding="utf-8") as file:
            next(csv.reader(file), None)
            values = np.fromiter((float(cell) for line in file for cell in line.split(",")), float)
        if len(values):
            _, times, *series = values.reshape(-1, 3 + len(self.regions.names)).T
            names = ["whole frame", *self.regions.names]
            plot_over_time(plot, times, dict(zip(names, series, strict=True)), title)


def _save_photo_results(
    picture: Path, density: Path, photo: Prepared, prediction: Prediction
) -> None:
    with replacing(picture) as partial:
        heat_map(Image.fromarray(photo.pixels), prediction).save(partial, "JPEG", quality=90)
    with replacing(density) as partial, partial.open("wb") as file:
        np.save(file, prediction.density)
