"""Finding files, and writing them so that nothing is lost."""

import csv
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hmstunet.errors import InputError


def natural_order(path: Path) -> list[str | int]:
    """A sort key under which IMG_2 comes before IMG_10."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def name_key(name: str) -> str:
    """A name as it compares across systems: macOS decomposes accents, Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


def files_under(
    folder: Path,
    *,
    role: Callable[[Path], object] = lambda _: None,
    on_repeat: Callable[[Path], None] = lambda _: None,
) -> list[Path]:
    """Every file below a folder in natural order, without hidden ones.

    Links are followed. A folder that is reached again in the same `role` is read once: under its
    own name, if that is below `folder` too.
    """
    files, seen = [], set()
    waiting = deque([(folder, frozenset[Path]())])
    while waiting:
        directory, ancestors = waiting.pop()
        real = directory.resolve()
        if real in ancestors or (real, role(directory)) in seen:
            on_repeat(directory)
            continue
        seen.add((real, role(directory)))
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                path = directory / entry.name
                if not os.path.isdir(path) if entry.is_symlink() else not entry.is_dir():
                    files.append(path)
                else:  # links wait until the real folders are done
                    add = waiting.appendleft if entry.is_symlink() else waiting.append
                    add((path, ancestors | {real}))
    return sorted(files, key=natural_order)


def require_file(path: Path) -> None:
    """Opening a named pipe would wait for ever, and a device may never end."""
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path}: is {kind}, not a file")


def refuse_inside(path: Path, data_folders: Iterable[Path]) -> None:
    """Keep output out of data folders, where a later run would take it for photos or labels."""
    for folder in data_folders:
        if path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path}: is inside the data folder {folder}; choose another place")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path` once it is whole and on the disk.

    The temporary name is fixed, so what a killed process left is reused and does not pile up.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def csv_rows(path: Path) -> Iterator[Callable[..., None]]:
    """Yield a function that writes one row and flushes it, so an interrupted run keeps its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)

        def write_row(*values: object) -> None:
            writer.writerow(map(_cell, values))
            file.flush()

        yield write_row


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.4f}"
    # A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
    if isinstance(value, str | Path) and str(value).lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
