"""Reading and writing video with PyAV, which the `video` extra installs."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from hmstunet.data.images import Pixels, check_resize
from hmstunet.errors import InputError, cause_of
from hmstunet.extras import import_extra
from hmstunet.files import replacing, require_file

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".mts", ".m2ts"}
    | {".ts", ".3gp", ".flv"}
)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds
    pixels: Pixels  # RGB, as a player shows it


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class Video:
    """A video file, read one frame at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self.av = path, import_extra("av", "video", f"{path}: video")
        require_file(path)
        with ExitStack() as stack:
            try:
                # FFmpeg gets the open file and no protocol, so a playlist can name nothing else.
                file = stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))  # and no name
                options = {"protocol_whitelist": "none"}
                self.container = stack.enter_context(self.av.open(file, container_options=options))
            except (self.av.FFmpegError, OSError) as error:
                raise InputError(f"{path}: damaged, or not a video ({cause_of(error)})") from error
            self.stream = self.container.streams.best("video")
            if self.stream is None or self.stream.codec_context is None:
                raise InputError(f"{path}: has no picture that can be decoded")
            self._close = stack.pop_all().close
        self.fps = float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self.seconds = self._declared_seconds()
        self.frames_read, self.time = 0, 0.0
        self._reached, self._damage = 0.0, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _declared_seconds(self) -> float:
        """The length of the longest stream, or 0. A trimmed clip declares frames that never
        show."""
        if self.container.format.name == "avi":  # FFmpeg fits an AVI's duration to what is left
            return float(self.stream.frames * self.stream.time_base)
        return float((self.container.duration or 0) / self.av.time_base)

    def samples(self, every: float) -> int | None:
        """About how many frames `frames(every)` gives."""
        return math.ceil(self.seconds / max(every, 1 / self.fps)) or None

    def frames(self, every: float = 0.0) -> Iterator[Frame]:
        """The first frame at or after each multiple of `every` seconds, or all frames for 0."""
        last_slot, start = -1, None
        for frame in self._decoded():
            # Phones vary their frame rate, so the frame's own time is used wherever it has one.
            start = frame.time if start is None else start
            time = 0.0 if frame.time is None or start is None else frame.time - start
            number, self.frames_read = self.frames_read, self.frames_read + 1
            self.time = time if time > self.time or number == 0 else self.time + 1 / self.fps
            slot = math.floor((self.time + 1e-6) / every) if every else number
            if slot > last_slot:
                last_slot = slot
                yield Frame(number, round(self.time, 6), self._as_shown(frame))

    def _decoded(self) -> Iterator[Any]:
        """Goes on past a damaged packet, and notes how far any stream has come."""
        origin = (self.container.start_time or 0) / self.av.time_base
        try:
            for packet in self.container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    self._reached = max(self._reached, end - origin)
                if packet.stream.index == self.stream.index:
                    try:
                        yield from packet.decode()
                    except self.av.InvalidDataError as error:
                        self._damage = cause_of(error)
        except self.av.FFmpegError as error:
            self._damage = cause_of(error)

    def _as_shown(self, frame: Any) -> Pixels:
        """With square pixels, and turned or mirrored as the display matrix says."""
        aspect = self.stream.sample_aspect_ratio or 1
        width, height = round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))
        check_resize(self.path, (frame.width, frame.height), (width, height))
        pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            # A stored (x, y) is shown at (a x + c y, b x + d y).
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
            if abs(b) > abs(a):
                pixels, a, d = pixels.transpose(1, 0, 2), c, b
            pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return np.ascontiguousarray(pixels)

    def check_complete(self) -> None:
        """Raise if a part could not be read. Some containers only estimate their length."""
        missing = self.seconds - self._reached
        if self._damage or not self.frames_read or missing > max(0.02 * self.seconds, 0.5):
            expected = round(self.seconds * self.fps)
            share = f" of {expected}" if expected > self.frames_read else ""
            cause = f" ({self._damage})" if self._damage else ""
            raise InputError(
                f"{self.path}: damaged or cut short: {self.frames_read}{share} frames "
                f"could be read{cause}"
            )

    @contextmanager
    def writer(self, path: Path, every: float) -> Iterator[Callable[[Image.Image], None]]:
        """Yield a function that adds a picture to an H.264 file, which plays at this video's pace.

        The file appears only once it is whole. An interrupted run keeps the frames so far.
        """
        fps = max(min(self.fps, 1 / every) if every else self.fps, 1)
        stream: Any = None

        def write(picture: Image.Image) -> None:
            nonlocal stream
            if stream is None:
                partial = stack.enter_context(replacing(path))
                file = stack.enter_context(partial.open("wb"))
                output = stack.enter_context(self.av.open(file, "w", format="mp4"))
                rate = Fraction(fps).limit_denominator(1001)
                stream = output.add_stream("libx264", rate, options={"preset": "veryfast"})
                codec = stream.codec_context
                codec.width, codec.height = (side + side % 2 for side in picture.size)
                codec.pix_fmt = "yuv420p"  # with even sides, which is what browsers play
            stream.container.mux(stream.encode(self.av.VideoFrame.from_image(picture)))

        stop: BaseException | None = None
        with ExitStack() as stack:
            try:
                yield write
            except (InputError, KeyboardInterrupt) as error:
                stop = error
            if stream is not None:
                stream.container.mux(stream.encode(None))
        if stop:
            raise stop
