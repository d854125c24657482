"""The JSON of NWPU-Crowd, and of CCLabeler, with which it was labelled."""

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks, centre

NAME = "NWPU-Crowd's and CCLabeler's JSON"


def recognises(source: Source) -> bool:
    return source.has_key("human_num") or (source.has_key("points") and source.has_key("img_id"))


def read(source: Source) -> list[Marks]:
    marks = Marks(str(source.json.get("img_id") or ""))
    shapes = marks.of()
    for point in source.json.get("points") or ():
        shapes.points.append([point["x"], point["y"]] if isinstance(point, dict) else point)
    if not shapes.points:  # NWPU-Crowd has a box around each of its points too
        for box in source.json.get("boxes") or ():
            corners = (
                [box[key] for key in ("x1", "y1", "x2", "y2")] if isinstance(box, dict) else box
            )
            shapes.centres.append(centre(*corners))
    return [marks]
