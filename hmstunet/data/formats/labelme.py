"""LabelMe's JSON."""

from typing import Any

from hmstunet.data.formats.source import Source
from hmstunet.data.images import Size
from hmstunet.data.marks import Marks, as_points, size_of

NAME = "LabelMe"


def recognises(source: Source) -> bool:
    return source.has_key("shapes")


def labelme_size(content: dict[str, Any]) -> Size | None:
    return size_of(content.get("imageWidth"), content.get("imageHeight"))


def read(source: Source) -> list[Marks]:
    photo, size = source.json.get("imagePath") or "", labelme_size(source.json)
    marks = Marks(photo, size, tool_turns_photos=size is not None, stored_size_is_proof=True)
    for shape in source.json["shapes"]:
        kind, shapes = shape.get("shape_type"), marks.of(shape.get("label"))
        if kind in ("point", "points"):
            shapes.points += shape["points"]
        elif kind == "rectangle":
            shapes.centres.append(as_points(source.path, shape["points"]).mean(axis=0))
        elif kind == "circle":
            shapes.centres.append(shape["points"][0])
        else:
            shapes.others += 1
    return [marks]
