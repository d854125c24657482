"""Training photos, decoded and resized once, as raw files that are mapped into memory."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from hmstunet.console import track
from hmstunet.data.dataset import Sample, inside
from hmstunet.data.images import Pixels, Resize, Size, check_resize, open_image, resized_pixels
from hmstunet.data.marks import Points
from hmstunet.errors import InputError
from hmstunet.files import replacing
from hmstunet.threads import prefetch

_FOLDER = "pixels-v1"
_DECODER = 2  # raise it whenever a photo would decode to other pixels


@dataclass(frozen=True, eq=False)
class CachedSample:
    """A resized photo, with the heads that lie on it."""

    file: Path
    size: Size
    points: Points
    claim: BaseFileLock | None = None  # held while this lives, so that no other run removes files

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
    folder = cache_dir / _FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    claim = FileLock(folder / f".{uuid.uuid4().hex}.claim", thread_local=False)
    cached = [_plan(sample, resize, crop, folder, claim) for sample in samples]
    with FileLock(folder / ".lock"):
        if not _is_in_use(folder):
            _remove_outdated(folder, {entry.file for entry in cached})
        claim.acquire()
        missing = {
            entry.file: (sample.path, entry)
            for sample, entry in zip(samples, cached, strict=True)
            if not entry.file.exists() or entry.file.stat().st_size != entry.bytes
        }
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


def _plan(
    sample: Sample, resize: Resize, crop: int, folder: Path, claim: BaseFileLock
) -> CachedSample:
    """Where a sample is cached: `<which photo at which size>.<which version of it>`."""
    if sample.points is None:
        raise InputError(f"{sample.path}: has no labels to train on")
    size = Resize(min_side=crop)(resize(sample.size))
    check_resize(sample.path, sample.size, size)
    # Moved onto the border instead, the points outside would pile up there as false heads.
    points = sample.points[inside(sample.points, sample.size)] * np.divide(size, sample.size)
    stat = sample.path.stat()
    which = _digest(str(sample.path.resolve()), size)
    version = _digest(_DECODER, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return CachedSample(folder / f"{which}.{version}", size, points.astype(np.float32), claim)


def _is_in_use(folder: Path) -> bool:
    """Whether a run holds a claim. The system lets go of one however its process ends."""
    for file in list(folder.glob(".*.claim")):
        try:
            with FileLock(file, timeout=0):
                file.unlink(missing_ok=True)
        except Timeout:
            return True
    return False


def _remove_outdated(folder: Path, current: set[Path]) -> None:
    stems = {file.stem for file in current}
    for file in folder.iterdir():
        if (file.stem in stems and file not in current) or file.suffix == ".partial":
            file.unlink()


def _write(photo: Path, entry: CachedSample) -> None:
    pixels = resized_pixels(open_image(photo), entry.size)
    with replacing(entry.file) as partial:
        partial.write_bytes(pixels.data)
