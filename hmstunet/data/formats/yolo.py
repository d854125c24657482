"""YOLO's text files: a class's number, and a box's centre and size as fractions of the photo's."""

import re
from pathlib import Path
from typing import Any

from hmstunet.data.formats.source import Source, reading
from hmstunet.data.marks import Marks
from hmstunet.data.tables import read_lines
from hmstunet.errors import InputError

NAME = "YOLO"
CLASS_LISTS = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_ROW = re.compile(r"\s*[0-9]+(?:\.0*)?(?:\s+-?[0-9.]+(?:[eE]-[0-9]+)?){4,}\s*")


def recognises(source: Source) -> bool:
    if source.suffix != ".txt" or source.columns != 2:
        return False
    first = next((line for line in source.lines if line.strip()), "")
    return bool(_ROW.fullmatch(first)) and all(abs(float(n)) < 1.5 for n in first.split()[1:5])


def read(source: Source) -> list[Marks]:
    marks, names = Marks(relative=True), _class_names(source, source.path.parent)
    for number, line in enumerate(source.lines, 1):
        if not line.strip():
            continue
        where = f"{source.path}, line {number}"
        if not _ROW.fullmatch(line):
            raise InputError(f"{where}: expected a class and a box, got {line.strip()!r}")
        index, x, y, *rest = map(float, line.split())
        if names is not None and int(index) not in names:
            raise InputError(f"{where}: has class {index:.0f}, which the list of classes lacks")
        shapes = marks.of(names[int(index)] if names else int(index))
        if len(rest) > 3:  # a polygon or a pose; a box may have a confidence after it
            shapes.others += 1
        else:
            shapes.centres.append([x, y])
    return [marks]


def _class_names(source: Source, folder: Path) -> dict[int, str] | None:
    """From the nearest list of classes, in this folder or one above it within the data set."""
    if folder not in source.class_lists:
        lists = [path for name in CLASS_LISTS if (path := folder / name).exists()]
        at_the_top = folder in (source.root or folder, folder.parent)
        source.class_lists[folder] = (
            _read_list(lists[0])
            if lists
            else None
            if at_the_top
            else _class_names(source, folder.parent)
        )
    return source.class_lists[folder]


def _read_list(path: Path) -> dict[int, str]:
    with reading(path):
        if path.suffix in (".yaml", ".yml"):
            import yaml

            names: Any = yaml.safe_load(path.read_bytes())["names"]
        else:
            names = "\n".join(read_lines(path)).strip().split("\n")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): str(name) for index, name in pairs}
