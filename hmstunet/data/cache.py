"""Training photos, decoded and resized once, as raw files that are mapped into memory."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from hmstunet.console import track
from hmstunet.data.dataset import Sample, inside
from hmstunet.data.images import Pixels, Resize, Size, open_image, resized_pixels
from hmstunet.data.labels import Points
from hmstunet.errors import InputError
from hmstunet.files import replacing
from hmstunet.threads import prefetch

_LAYOUT = "pixels-v1"  # change it whenever a photo would decode to other pixels


@dataclass(frozen=True, eq=False)
class CachedSample:
    """A resized photo, with the heads that lie on it."""

    file: Path
    size: Size
    points: Points

    @property
    def bytes(self) -> int:
        return self.size[0] * self.size[1] * 3

    def pixels(self) -> Pixels:
        """Mapped anew each time: a map holds a file open, and a data set has thousands."""
        with self.file.open("rb") as file:
            return np.memmap(file, np.uint8, "r", shape=(self.size[1], self.size[0], 3))


def cache_samples(
    samples: Sequence[Sample], resize: Resize, crop: int, cache_dir: Path
) -> list[CachedSample]:
    """Decode the photos that are new or have changed. One smaller than the crop is enlarged.

    Each photo has a file of its own, written atomically, so an interrupted call loses one at most,
    and runs with other splits of the same photos share the files.
    """
    folder = cache_dir / _LAYOUT
    folder.mkdir(parents=True, exist_ok=True)
    cached = [_plan(sample, resize, crop, folder) for sample in samples]
    with FileLock(folder / ".lock"):
        missing = {
            entry.file: (sample.path, entry)
            for sample, entry in zip(samples, cached, strict=True)
            if not entry.file.exists() or entry.file.stat().st_size != entry.bytes
        }
        _remove_outdated(folder, set(missing))
        needed = sum(entry.bytes for _, entry in missing.values())
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{cache_dir}: the decoded photos need {needed / 1e6:,.0f} MB, and "
                f"{free / 1e6:,.0f} MB are free; make room, or choose another --cache-dir"
            )
        workers = min(os.cpu_count() or 1, 8)
        jobs = prefetch(lambda job: _write(*job), missing.values(), workers=workers)
        for job in track(jobs, "decoding photos", len(missing)):
            job.result()
    return cached


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=10).hexdigest()


def _plan(sample: Sample, resize: Resize, crop: int, folder: Path) -> CachedSample:
    """Where a sample is cached: `<which photo at which size>.<which version of it>`."""
    if sample.points is None:
        raise InputError(f"{sample.path}: has no labels to train on")
    size = Resize(min_side=crop)(resize(sample.size))
    # Moved onto the border instead, the points outside would pile up there as false heads.
    points = sample.points[inside(sample.points, sample.size)] * np.divide(size, sample.size)
    stat = sample.path.stat()
    which = _digest(str(sample.path.resolve()), size)
    version = _digest(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return CachedSample(folder / f"{which}.{version}", size, points.astype(np.float32))


def _remove_outdated(folder: Path, replacements: set[Path]) -> None:
    stems = {file.stem for file in replacements}
    for file in folder.iterdir():
        if file.stem in stems or file.suffix == ".partial":
            file.unlink()


def _write(photo: Path, entry: CachedSample) -> None:
    pixels = resized_pixels(open_image(photo), entry.size)
    with replacing(entry.file) as partial:
        partial.write_bytes(pixels.data)
