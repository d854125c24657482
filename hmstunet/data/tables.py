"""Points from CSV and text files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hmstunet.data.images import is_image
from hmstunet.data.marks import HEAD_CLASSES, PERSON_CLASSES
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
_CLASS_COLUMNS = ("class", "classname", "category", "categoryname", "labelname", "label")
_ANNOTATOR_COLUMNS = ("annotator", "annotatorid", "labeller", "labeler", "rater", "completedby")
_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "mean", "average"}
# What stands in a cell where a program had no number.
_NO_NUMBER = re.compile(
    r"[+-]?(?:nan|inf|infinity)|na|n/a|none|null|-|\?|#[a-z/0]+[!?]?", re.IGNORECASE
)
_NAME_THE_COLUMNS = "put a header line above the points that names the columns x and y"


class _Layout(NamedTuple):
    delimiter: str
    start: int  # index of the first line that may hold a point
    width: int
    x: int
    y: int
    photo: int | None
    header: str | None = None
    kind: int | None = None
    annotator: int | None = None


class Row(NamedTuple):
    photo: str
    point: tuple[float, float] | None  # a photo's name alone says that it has no people
    kind: str | None = None
    annotator: str | None = None


def read_lines(path: Path) -> list[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8")
    return text.split("\n")


def read_table(path: Path, lines: list[str], *, by_photo: bool, columns: int) -> Iterator[Row]:
    """The rows of a table, each under the name of its photo if `by_photo`, else under "".

    Without a header, a row must be just x and y, after the photo's name if there is one. A format
    that is known to have more `columns` says so.
    """
    if all(map(_is_filler, lines)) and not by_photo:
        return
    layout = _find_header(path, lines) or _infer_layout(path, lines, columns)
    if by_photo and layout.photo is None:
        raise InputError(f"{path}: no photo has its name, and no column `image` names any")
    rows = list(_rows(path, lines, layout))
    _refuse_summaries(path, rows)
    decimal = _decimal_mark(path, rows, layout)
    if layout.kind is not None and layout.kind == layout.photo:
        # ImageJ's `Label` names the photo. Anybody else's `label` has a class that we know.
        values = {cells[layout.kind].casefold() for _, cells in rows}
        if by_photo or not values & {*HEAD_CLASSES, *PERSON_CLASSES}:
            layout = layout._replace(kind=None)

    for line, cells in rows:
        photo = cells[layout.photo] if by_photo and layout.photo is not None else ""
        if by_photo and not photo:
            raise InputError(f"{path}, line {line}: names no photo")
        x, y, point = cells[layout.x], cells[layout.y], None
        if x or y or layout.photo is None:
            point = _number(path, line, x, decimal), _number(path, line, y, decimal)
        kind, annotator = (None if i is None else cells[i] for i in (layout.kind, layout.annotator))
        yield Row(photo, point, kind, annotator)


def _refuse_summaries(path: Path, rows: list[tuple[int, list[str]]]) -> None:
    """A row of totals has such a word where the rows beside it have something else."""
    for index, (line, cells) in enumerate(rows):
        for column, cell in enumerate(cells):
            if (word := cell.lower().rstrip(":")) in _SUMMARIES:
                beside = rows[max(index - 1, 0) : index] + rows[index + 1 : index + 2]
                if all(others[column] != cell for _, others in beside):
                    raise InputError(
                        f"{path}, line {line}: looks like a {word} row, not a point; remove it"
                    )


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
            photo, kind, annotator = (
                next((names.index(name) for name in known if name in names), None)
                for known in (_PHOTO_COLUMNS, _CLASS_COLUMNS, _ANNOTATOR_COLUMNS)
            )
            x, y = map(axes.index, "xy")
            return _Layout(delimiter, index + 1, len(cells), x, y, photo, line, kind, annotator)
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
        for above, text in enumerate(lines[:index]):
            words = [cell for cell in _split(text.lstrip("# "), delimiter) if cell]
            same_width = len(words) == len(cells) - first
            if not _is_filler(text) and _is_a_row(_split(text, delimiter), same_width):
                return _Layout(delimiter, above, len(cells), x, x + 1, photo)  # to be reported
            if same_width and (
                _OTHER_AXES.search(text) or not (delimiter == " " or _is_filler(text))
            ):
                raise InputError(  # a header, which may mean y before x
                    f"{path}, line {above + 1}: cannot tell x from y in {text.strip()!r}; "
                    "name the columns x and y"
                )
        return _Layout(delimiter, index, len(cells), x, x + 1, photo)
    raise InputError(f"{path}: found no points; {_NAME_THE_COLUMNS}")


def _is_a_row(cells: list[str], same_width: bool) -> bool:
    """Whether a line above the points is a point that went wrong, and not a title."""
    words = [cell for cell in cells if cell]
    numbers = [bool(_NUMBER.fullmatch(word) or _NO_NUMBER.fullmatch(word)) for word in words]
    return bool(words) and (numbers[0] or is_image(Path(words[0])) or (same_width and any(numbers)))


def _rows(path: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row that should hold a point, padded to the table's width, with its line number."""
    body = ["" if _is_filler(line) or line == layout.header else line for line in lines]
    for number, cells in _records(body[layout.start :], layout.delimiter, strict=True):
        where = f"{path}, line {layout.start + number}"
        # Between spaces a missing cell leaves no trace, and moves the others.
        if len(cells) > layout.width or (layout.delimiter == " " and 1 < len(cells) < layout.width):
            raise InputError(f"{where}: has {len(cells)} cells, not {layout.width}: {cells}")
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
