"""Reads a label file in any of the formats of `formats/`."""

from pathlib import Path

from hmstunet.data.formats import arrays, coco, cvat, label_studio, labelme, nwpu, table, voc, yolo
from hmstunet.data.formats.source import Source, reading
from hmstunet.data.marks import Labels, Marks, choose_classes
from hmstunet.errors import InputError

_FORMATS = (yolo, table, arrays, labelme, cvat, coco, voc, label_studio, nwpu)
LABEL_SUFFIXES = table.SUFFIXES | {".npy", ".mat", ".json", ".xml"}


def read_marks(source: Source) -> list[Marks]:
    """The marks on each photo that a file covers."""
    with reading(source.path):
        # An empty text file is how people say "nobody". No tool writes an empty one of the others.
        if source.suffix not in table.SUFFIXES and not source.path.stat().st_size:
            raise InputError(
                f"{source.path}: is damaged: it has no bytes; for a photo of nobody, put an empty "
                ".txt file in its place"
            )
        for reader in _FORMATS:
            if reader.recognises(source):
                return list(reader.read(source))
    names = ", ".join(reader.NAME for reader in _FORMATS)
    raise InputError(f"{source.path}: is in none of the formats that can be read: {names}")


def read_labels(path: Path, *, by_photo: bool = False, columns: int = 2) -> list[Labels]:
    """The heads in one file, taken as a whole data set."""
    found = read_marks(Source(path, by_photo, columns))
    classes = choose_classes(path, set().union(*(marks.class_names() for marks in found)))
    with reading(path):
        return [marks.heads(path, classes) for marks in found]
