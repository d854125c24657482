"""CVAT's XML for images, of a task or of a project with subsets."""

from xml.etree.ElementTree import Element

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks, centre, head_of, size_of
from hmstunet.errors import InputError

NAME = "CVAT for images"


def recognises(source: Source) -> bool:
    is_cvats = source.xml.tag == "annotations" and source.xml.find("meta") is not None
    return is_cvats or source.xml.find("image[@name]") is not None


def read(source: Source) -> list[Marks]:
    if not (images := source.xml.findall("image")):
        raise InputError(f"{source.path}: has no <image>; export the task as 'CVAT for images'")
    return list(map(_marks, images))


def _marks(image: Element) -> Marks:
    # A project keeps each subset's photos in a folder of that name.
    photo = "/".join(filter(None, [image.get("subset"), image.attrib["name"]]))
    marks = Marks(
        photo, size_of(image.get("width"), image.get("height")), stored_size_is_proof=True
    )
    for shape in image:
        if shape.tag == "tag":
            continue
        value, shapes = shape.attrib, marks.of(shape.get("label"))
        if shape.tag == "points":
            shapes.points += _points(shape)
        elif shape.tag == "box":
            shapes.centres.append(centre(value["xtl"], value["ytl"], value["xbr"], value["ybr"]))
        elif shape.tag == "ellipse":
            shapes.centres.append([float(value["cx"]), float(value["cy"])])
        elif joints := [joint for joint in shape.findall("points") if joint.get("outside") != "1"]:
            names = [joint.get("label", "") for joint in joints]
            shapes.points.append(head_of([_points(joint)[0] for joint in joints], names))
        else:
            shapes.others += 1
    return marks


def _points(shape: Element) -> list[list[float]]:
    return [list(map(float, pair.split(","))) for pair in shape.attrib["points"].split(";")]
