"""Label Studio's JSON export."""

import math
from typing import Any
from urllib.parse import unquote

from hmstunet.data.formats.source import Source
from hmstunet.data.images import IMAGE_SUFFIXES
from hmstunet.data.marks import Marks
from hmstunet.errors import InputError

NAME = "Label Studio's JSON"


def recognises(source: Source) -> bool:
    tasks = source.json if isinstance(source.json, list) else [source.json]
    return bool(tasks) and all(
        isinstance(t, dict) and {"data", "annotations"} <= t.keys() for t in tasks
    )


def read(source: Source) -> list[Marks]:
    found = []
    for task in source.json if isinstance(source.json, list) else [source.json]:
        annotations = [each for each in task["annotations"] if not each.get("was_cancelled")]
        if not annotations:  # nobody has labelled it, which does not mean that it shows nobody
            continue
        # Its percentages are of the photo as a browser shows it.
        marks = Marks(_photo(source, task["data"]), relative=True, tool_turns_photos=True)
        if len(annotations) > 1:
            marks.fault = f"has {len(annotations)} annotations of {marks.photo}; keep one"
        for results in _regions(annotations[0]["result"]):
            _add(marks, results)
        found.append(marks)
    return found


def _photo(source: Source, data: dict[str, Any]) -> str:
    for value in data.values():
        address = unquote(str(value)).split("?d=")[-1].partition("?")[0]
        if address.lower().endswith(tuple(IMAGE_SUFFIXES)):
            return address
    raise InputError(f"{source.path}: a task's data names no photo")


def _regions(results: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """A region has a result for its shape, and may have others for its class and its attributes."""
    regions: dict[object, list[dict[str, Any]]] = {}
    for index, result in enumerate(results):
        if "value" in result:
            regions.setdefault(result.get("id", index), []).append(result)
    return list(regions.values())


def _add(marks: Marks, results: list[dict[str, Any]]) -> None:
    value = {key: each for result in results for key, each in result["value"].items()}
    names = [name for key, each in value.items() if key.endswith("labels") for name in each]
    shapes = marks.of(names[0] if names else None)
    if "height" in value:  # a rectangle, which turns about its top left corner, in pixels
        aspect = results[0].get("original_width", 1) / results[0].get("original_height", 1)
        angle = math.radians(value.get("rotation") or 0)
        half = complex(value["width"] * aspect, value["height"]) / 2
        half *= complex(math.cos(angle), math.sin(angle))
        shapes.centres.append(
            [(value["x"] + half.real / aspect) / 100, (value["y"] + half.imag) / 100]
        )
    elif "radiusX" in value:
        shapes.centres.append([value["x"] / 100, value["y"] / 100])
    elif "x" in value:
        shapes.points.append([value["x"] / 100, value["y"] / 100])
    elif value.keys() & {"points", "rle", "vertices"}:
        shapes.others += 1
