"""CSV and text tables, for one photo or for many."""

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks
from hmstunet.data.tables import read_table
from hmstunet.files import name_key

NAME = "tables (.csv, .tsv, .txt)"
SUFFIXES = frozenset({".csv", ".tsv", ".txt"})


def recognises(source: Source) -> bool:
    return source.suffix in SUFFIXES


def read(source: Source) -> list[Marks]:
    photos = {} if source.by_photo else {"": Marks()}
    annotators: dict[str, str] = {}
    for row in read_table(
        source.path, source.lines, by_photo=source.by_photo, columns=source.columns
    ):
        key = name_key(row.photo)
        marks = photos.get(key) or photos.setdefault(key, Marks(row.photo))
        if row.point:
            marks.of(row.kind).points.append(row.point)
        if row.annotator and (first := annotators.setdefault(key, row.annotator)) != row.annotator:
            photo = row.photo or "its photo"
            marks.fault = f"has marks on {photo} by both {first} and {row.annotator}; keep one's"
    return list(photos.values())
