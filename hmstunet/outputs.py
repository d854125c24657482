"""The one rule for what a command may write over.

It never replaces one of its inputs, a checkpoint, or what may be a label file. It does replace its
own earlier results, which it knows by their names and their first lines.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hmstunet.errors import InputError
from hmstunet.files import name_key

PHOTO_RESULTS = (".heatmap.jpg", ".density.npy")
VIDEO_RESULTS = (".counts.csv", ".counts.png", ".heatmap.mp4")
_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".npy", ".mat", ".json", ".xml")
_RESULT_STARTS = re.compile(
    rb"path,count,(?:[^\r]*,)?heatmap\r\n"  # predict
    rb"|frame,time,count[,\r]"  # predict, of a video
    rb"|path,true,predicted,error\r\n"  # evaluate --csv
)
_SUBMISSION = re.compile(rb"(?:[^\s.]+ [0-9]+\.[0-9]{4}\r?\n)+")  # a photo's id, and its count


def is_result(path: Path) -> bool:
    """Whether a command of ours wrote this file."""
    if path.name.endswith((".heatmap.jpg", ".counts.png", ".heatmap.mp4")):
        return True
    if path.name.endswith(".density.npy"):  # or else the labels of a photo called *.density.jpg
        stem = path.name.removesuffix(".npy")
        return not any(path.with_name(stem + end).exists() for end in (".jpg", ".jpeg", ".png"))
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return False
    start = _start(path)
    return bool(
        _RESULT_STARTS.match(start) or _SUBMISSION.fullmatch(start, 0, start.rfind(b"\n") + 1)
    )


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1 << 16)


def _identity(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino


class Outputs:
    """Decides where a command with these inputs may write."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self.inputs = {_identity(path) for path in inputs if path.exists()}
        self.taken: set[str] = set()
        self.tries: dict[str, int] = {}

    def obstacle(self, path: Path) -> str | None:
        """What is at `path` that may not be replaced, if anything is."""
        if not path.exists():
            return None
        if not path.is_file():
            return "a folder" if path.is_dir() else "a pipe or a device"
        if _identity(path) in self.inputs:
            return "one of this command's inputs"
        start = _start(path)
        if path.suffix.lower() == ".safetensors" or start[4:10] == b'\0\0\0\0{"':
            return "a checkpoint"
        if start and path.suffix.lower() in _LABEL_SUFFIXES and not is_result(path):
            return "not an earlier result, and may hold labels"
        return None

    def require(self, path: Path) -> None:
        """For a file that the user has named."""
        if obstacle := self.obstacle(path):
            raise InputError(f"{path}: is {obstacle}, so it is not replaced; choose another name")
        if (key := name_key(str(path.resolve()))) in self.taken:
            raise InputError(f"{path}: is named for two results; choose another name for one")
        self.taken.add(key)

    def claim(self, folder: Path, stem: str, suffixes: Sequence[str]) -> list[Path]:
        """Names that clash with nothing: `stem`, else `stem-2` and so on, with each suffix."""
        stem = stem.encode(errors="replace")[:200].decode(errors="ignore")  # names end at 255 bytes
        while True:
            self.tries[stem] = number = self.tries.get(stem, 0) + 1
            name = stem if number == 1 else f"{stem}-{number}"
            paths = [folder / (name + suffix) for suffix in suffixes]
            keys = {name_key(path.name) for path in paths}
            if not keys & self.taken and all(map(self._is_free, paths)):
                self.taken |= keys
                return paths

    def _is_free(self, path: Path) -> bool:
        return not path.exists() or (is_result(path) and not self.obstacle(path))
