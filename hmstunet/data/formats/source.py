"""A label file, parsed once for all the readers that look at it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from hmstunet.data.tables import read_lines
from hmstunet.errors import InputError, cause_of
from hmstunet.files import require_file


@dataclass
class Source:
    path: Path
    by_photo: bool = False  # no photo has this file's name, so it must name its photos
    columns: int = 2  # in a table with no header
    root: Path | None = None  # the data set's folder
    class_lists: dict[Path, Any] = field(default_factory=dict)  # YOLO's, by folder, for all files

    @cached_property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def lines(self) -> list[str]:
        return read_lines(self.path)

    @cached_property
    def json(self) -> Any:
        return json.loads(self.path.read_bytes()) if self.suffix == ".json" else None

    @cached_property
    def xml(self) -> ElementTree.Element:
        """An empty element, for another kind of file."""
        if self.suffix != ".xml":
            return ElementTree.Element("")
        return ElementTree.parse(self.path).getroot()

    def has_key(self, key: str) -> bool:
        return isinstance(self.json, dict) and key in self.json


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever a parser raises on a user's file as an InputError that names the file."""
    try:
        require_file(path)
        yield
    except (InputError, MemoryError):
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except KeyError as error:
        raise InputError(f"{path}: lacks the entry {error}") from error
    except Exception as error:
        raise InputError(f"{path}: cannot be read ({cause_of(error)})") from error
