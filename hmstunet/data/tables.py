"""Points from CSV and text files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hmstunet.data.images import is_image
from hmstunet.errors import InputError

_DELIMITERS = ("\t", ";", "|", ",", " ")
_NUMBER = re.compile(r"[+-]?(?:[0-9]|[.,][0-9])[0-9.,]*(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]?[.,][0-9]{3}")  # 1.234 or 1,234: thousands, or decimals?
_AXIS = re.compile(
    r"(?:cent(?:er|re|roid)|c|pos|position|point|head|coord|pixel)?([xy])"
    r"(?:cent(?:er|re)|pos|position|coord|coordinate)?(?:px|pixels?)?"
)
_OTHER_AXES = re.compile(r"\b(?:rows?|cols?|columns?|axis|[ijrcuv])\b", re.IGNORECASE)
_PHOTO_COLUMNS = (
    *("filename", "file", "imagename", "imagefile", "imagepath", "filepath", "image", "img"),
    *("photo", "path", "imageid", "name", "label"),
)
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "sd"}
_NAME_THE_COLUMNS = "put a header line above the points that names the columns x and y"


class _Layout(NamedTuple):
    delimiter: str
    start: int  # index of the first line that may hold a point
    width: int
    x: int
    y: int
    photo: int | None
    header: str | None = None


def read_lines(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8")
    return text.split("\n")


def read_table(
    path: Path, *, by_photo: bool = False, columns: int = 2
) -> dict[str, list[tuple[float, float]]]:
    """The points of a table, under the name of their photo if `by_photo`, else under "".

    Without a header, a row must be just x and y, after the photo's name if there is one. A format
    that is known to have more `columns` says so.
    """
    lines = read_lines(path)
    if all(map(_is_filler, lines)) and not by_photo:
        return {"": []}
    layout = _find_header(path, lines) or _infer_layout(path, lines, columns)
    if by_photo and layout.photo is None:
        raise InputError(f"{path}: no photo has its name, and no column `image` names any")
    rows = list(_rows(path, lines, layout))
    decimal = _decimal_mark(path, rows, layout)

    points: dict[str, list[tuple[float, float]]] = {} if by_photo else {"": []}
    for line, cells in rows:
        photo = cells[layout.photo] if by_photo and layout.photo is not None else ""
        if by_photo and not photo:
            raise InputError(f"{path}, line {line}: names no photo")
        found = points.setdefault(photo, [])
        x, y = cells[layout.x], cells[layout.y]
        if x or y or layout.photo is None:  # a photo's name alone says that it has no people
            found.append((_number(path, line, x, decimal), _number(path, line, y, decimal)))
    return points


def _is_filler(line: str) -> bool:
    """A blank row or a comment. A spreadsheet's #DIV/0! is neither."""
    return re.fullmatch(r'(?:[\s,;|]|"")*|\s*#(?:\s.*)?', line) is not None


def _records(lines: list[str], delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells, without the empty cells at its end."""
    text = (
        (" ".join(line.split()) if delimiter == " " else line.rstrip()) + "\n" for line in lines
    )
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for record in reader:
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        yield reader.line_num, cells


def _split(line: str, delimiter: str) -> list[str]:
    return next(_records([line], delimiter, strict=False))[1]


def _find_header(path: Path, lines: list[str]) -> _Layout | None:
    """The layout that the first line with an x and a y column gives."""
    for index, line in enumerate(lines):
        if "x" not in line.lower():
            continue
        for delimiter in _DELIMITERS:
            cells = _split(line.lstrip("#"), delimiter)  # numpy.savetxt comments its header out
            names = [re.sub(r"[^\w]|_", "", cell.lower()) for cell in cells]
            axes = [match[1] if (match := _AXIS.fullmatch(name)) else "" for name in names]
            if "x" not in axes or "y" not in axes:
                continue
            # A title such as "Heads as x, y" is no header: it does not fit the row below it.
            below = next((row for row in lines[index + 1 :] if not _is_filler(row)), None)
            if below is not None and _find_header(path, [below]):
                break
            if axes.count("x") > 1 or axes.count("y") > 1:
                raise InputError(f"{path}, line {index + 1}: has more than one x or y column")
            if any(_point_delimiter(above) for above in lines[:index]):
                raise InputError(f"{path}, line {index + 1}: the header comes after some points")
            photo = next((names.index(name) for name in _PHOTO_COLUMNS if name in names), None)
            x, y = map(axes.index, "xy")
            return _Layout(delimiter, index + 1, len(cells), x, y, photo, line)
    return None


def _point_delimiter(line: str) -> str | None:
    """The delimiter under which a line is two or more numbers, perhaps after a photo's name."""
    for delimiter in _DELIMITERS:
        cells = [cell for cell in _split(line, delimiter) if cell]
        numbers = cells[1:] if cells and is_image(Path(cells[0])) else cells
        if len(numbers) >= 2 and all(map(_NUMBER.fullmatch, numbers)):
            return delimiter
    return None


def _infer_layout(path: Path, lines: list[str], columns: int) -> _Layout:
    """The layout of a table that has no header, from its first point."""
    for index, line in enumerate(lines):
        if _is_filler(line) or not (delimiter := _point_delimiter(line)):
            continue
        cells = _split(line, delimiter)
        first = next(column for column, cell in enumerate(cells) if cell)
        photo = first if is_image(Path(cells[first])) else None
        x = first + (photo is not None)
        if len(cells) - x not in (2, columns):
            raise InputError(
                f"{path}, line {index + 1}: has {len(cells) - x} numbers; {_NAME_THE_COLUMNS}"
            )
        start = index
        for above, text in reversed(list(enumerate(lines[:index]))):
            words = [cell for cell in _split(text.lstrip("# "), delimiter) if cell]
            is_row = words and (_NUMBER.fullmatch(words[0]) or is_image(Path(words[0])))
            if is_row and not _is_filler(text):
                start = above  # not a title: let it be read, or reported, as a row
            elif len(words) == len(cells) - first and (
                _OTHER_AXES.search(text) or not (delimiter == " " or _is_filler(text))
            ):  # a header, which may mean y before x
                raise InputError(
                    f"{path}, line {above + 1}: cannot tell x from y in {text.strip()!r}; "
                    "name the columns x and y"
                )
        return _Layout(delimiter, start, len(cells), x, x + 1, photo)
    raise InputError(f"{path}: found no points; {_NAME_THE_COLUMNS}")


def _rows(path: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row that should hold a point, padded to the table's width, with its line number."""
    body = ["" if _is_filler(line) or line == layout.header else line for line in lines]
    for number, cells in _records(body[layout.start :], layout.delimiter, strict=True):
        where = f"{path}, line {layout.start + number}"
        # Between spaces a missing cell leaves no trace, and moves the others.
        if len(cells) > layout.width or (layout.delimiter == " " and 1 < len(cells) < layout.width):
            raise InputError(f"{where}: has {len(cells)} cells, not {layout.width}: {cells}")
        if summary := _SUMMARIES.intersection(cell.lower().rstrip(":") for cell in cells):
            raise InputError(f"{where}: looks like a {summary.pop()} row, not a point; remove it")
        if cells:
            yield layout.start + number, cells + [""] * (layout.width - len(cells))


def _decimal_mark(path: Path, rows: list[tuple[int, list[str]]], layout: _Layout) -> str:
    """The file's decimal mark, from the first coordinate that can be read only one way."""
    unsure = None
    for line, cells in rows:
        for cell in (cells[layout.x], cells[layout.y]):
            marks = re.findall(r"[.,]", cell)
            if marks and not _GROUPED.fullmatch(cell):
                return str(marks[-1])
            # Where commas are decimal marks, spreadsheets put semicolons between the cells.
            if marks and not unsure and (marks == [","] or layout.delimiter == ";"):
                unsure = f"{path}, line {line}: {cell!r}"
    if unsure:
        raise InputError(
            f"{unsure} could have a decimal mark or a thousands separator; "
            "save the numbers without separators, or with two decimals"
        )
    return "."


def _number(path: Path, line: int, cell: str, decimal: str) -> float:
    separators = ("," if decimal == "." else ".") + "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    plain = re.sub(rf"(?<=[0-9])[{separators}](?=[0-9]{{3}}(?![0-9]))", "", cell, count=1)
    if len(re.split(f"[{separators}]", cell)[0].lstrip("+-")) > 2:  # 123,456 px is in no photo
        plain = cell
    if _NUMBER.fullmatch(plain) and plain.count(",") + plain.count(".") == (decimal in plain):
        return float(plain.replace(",", "."))
    raise InputError(
        f"{path}, line {line}: {cell!r} is not a number with {decimal!r} as its decimal mark"
        if _NUMBER.fullmatch(cell)
        else f"{path}, line {line}: expected a coordinate, got {cell!r}"
    )
