"""Reading and writing video with OpenCV, which the `video` extra installs."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from hmstunet.data.images import Pixels
from hmstunet.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".mts", ".m2ts"}
    | {".ts", ".3gp", ".flv"}
)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds
    pixels: Pixels  # upright RGB


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _opencv(path: Path) -> Any:
    # FFmpeg and OpenCV would print their own account of a damaged file next to ours.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        import cv2
    except ImportError:
        raise InputError(f"{path}: video needs OpenCV: pip install 'hmstunet[video]'") from None
    return cv2


class Video:
    """A video file, read one frame at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self.cv2 = path, _opencv(path)
        # An absolute path, which FFmpeg cannot take for a protocol or a device.
        self.capture = self.cv2.VideoCapture(str(path.absolute()), self.cv2.CAP_FFMPEG)
        if not self.capture.isOpened():
            raise InputError(f"{path}: damaged, or not a video that OpenCV reads")
        self.capture.set(self.cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # not every release's default
        self.fps: float = self.capture.get(self.cv2.CAP_PROP_FPS) or 25.0
        self.length = max(int(self.capture.get(self.cv2.CAP_PROP_FRAME_COUNT)), 0)  # 0: unknown
        self.frames_read, self.time = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.capture.release()

    def samples(self, every: float) -> int | None:
        """About how many frames `frames(every)` gives."""
        return math.ceil(self.length / max(every * self.fps, 1)) or None

    def frames(self, every: float = 0.0) -> Iterator[Frame]:
        """The first frame at or after each multiple of `every` seconds, or all frames for 0."""
        last_slot = -1
        while self.capture.grab():
            # Phones vary their frame rate, so the frame's own time is used wherever it has one.
            time = self.capture.get(self.cv2.CAP_PROP_POS_MSEC) / 1000
            number, self.frames_read = self.frames_read, self.frames_read + 1
            self.time = time if time > self.time or number == 0 else self.time + 1 / self.fps
            slot = math.floor((self.time + 1e-6) / every) if every else number
            if slot > last_slot:
                decoded, bgr = self.capture.retrieve()
                if decoded:
                    last_slot = slot
                    rgb = self.cv2.cvtColor(bgr, self.cv2.COLOR_BGR2RGB)
                    yield Frame(number, round(self.time, 6), rgb)

    def check_complete(self) -> None:
        """Raise if the frames ran out early. Some containers only estimate their length."""
        reached = max(self.frames_read, self.time * self.fps + 1)
        if not self.frames_read or self.length - reached > max(0.02 * self.length, self.fps / 2):
            raise InputError(
                f"{self.path}: damaged or cut short: only {self.frames_read} of "
                f"{self.length} frames could be read"
            )

    @contextmanager
    def writer(self, path: Path, every: float) -> Iterator[Callable[[Image.Image], None]]:
        """Yield a function that adds a picture to an MP4 file, which plays at this video's pace."""
        output: Any = None
        size = (0, 0)

        def write(picture: Image.Image) -> None:
            nonlocal output, size
            if output is None:
                fps = min(self.fps, 1 / every) if every else self.fps
                codec, size = self.cv2.VideoWriter.fourcc(*"mp4v"), picture.size
                output = self.cv2.VideoWriter(str(path.absolute()), codec, max(fps, 1), size)
                if not output.isOpened():
                    raise InputError(f"{path}: OpenCV cannot write this video")
            output.write(
                self.cv2.cvtColor(np.asarray(picture.resize(size)), self.cv2.COLOR_RGB2BGR)
            )

        try:
            yield write
        finally:
            if output is not None:
                output.release()
