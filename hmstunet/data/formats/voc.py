"""Pascal VOC's XML, as LabelImg writes it."""

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks, centre, size_of

NAME = "Pascal VOC"


def recognises(source: Source) -> bool:
    return source.xml.tag == "annotation"


def read(source: Source) -> list[Marks]:
    root = source.xml
    size = size_of(root.findtext("size/width"), root.findtext("size/height"))
    marks = Marks((root.findtext("filename") or "").strip(), size)
    for thing in root.findall("object"):
        shapes = marks.of(thing.findtext("name"))
        if (box := thing.find("bndbox")) is not None:
            shapes.centres.append(centre(*map(box.findtext, ("xmin", "ymin", "xmax", "ymax"))))
        elif (point := thing.find("point")) is not None:
            shapes.points.append([float(point.findtext(axis, "")) for axis in "xy"])
        else:
            shapes.others += 1
    return [marks]
