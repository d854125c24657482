"""Finding files, and writing them so that nothing is lost."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hmstunet.errors import InputError


def natural_order(path: Path) -> list[str | int]:
    """A sort key under which IMG_2 comes before IMG_10."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def files_under(folder: Path) -> list[Path]:
    """Every file below a folder in natural order, without hidden ones. Links are followed."""

    def walk(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
        if (real := directory.resolve()) in ancestors:
            return
        for path in directory.iterdir():
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            yield from walk(path, ancestors | {real}) if path.is_dir() else [path]

    return sorted(walk(folder, set()), key=natural_order)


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
