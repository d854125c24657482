"""Readers of label files: tables, NumPy, MATLAB, LabelMe, COCO and CVAT."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hmstunet.data.images import Size
from hmstunet.data.tables import read_table
from hmstunet.errors import InputError, cause_of

type Points = NDArray[np.float32]  # [N, 2] as (x, y), in pixels from the top left corner

_TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
LABEL_SUFFIXES = _TABLE_SUFFIXES | {".npy", ".mat", ".json", ".xml"}


@dataclass(frozen=True)
class Labels:
    """What a file says about one photo."""

    points: Points
    photo: str = ""  # the photo's name or path, if the file gives it
    size: Size | None = None  # the photo's size as the labelling tool saw it
    size_shows_frame: bool = True  # whether that size tells if the tool applied EXIF rotation
    ignored: int = 0  # shapes that mark no single head, such as lines and polygons


def read_labels(path: Path, *, by_photo: bool = False, columns: int = 2) -> list[Labels]:
    """The labels of each photo that a file covers. The keywords are `read_table`'s."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix in _TABLE_SUFFIXES:
            table = read_table(path, by_photo=by_photo, columns=columns)
            return [Labels(_points(path, points), photo) for photo, points in table.items()]
        if path.stat().st_size < 8 and not path.read_bytes().strip():
            return [Labels(_points(path, []))]
        if suffix == ".npy":
            return [Labels(_points(path, np.load(path, allow_pickle=False)))]
        if suffix == ".mat":
            return [Labels(_points(path, _read_matlab(path)))]
        if suffix == ".xml":
            return _read_cvat(path)
        return _read_json(path, json.loads(path.read_bytes()))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever a parser raises on a user's file as an InputError that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except KeyError as error:
        raise InputError(f"{path}: lacks the entry {error}") from error
    except Exception as error:
        raise InputError(f"{path}: cannot be read ({cause_of(error)})") from error


def _points(path: Path, values: ArrayLike) -> Points:
    points = np.asarray(values, dtype=np.float32)
    if points.size == 0 or points.shape == (2,):
        points = points.reshape(-1, 2)
    if points.ndim != 2 or points.shape[1] != 2:
        raise InputError(f"{path}: expected points as an N x 2 array of x, y, got {points.shape}")
    if not np.isfinite(points).all():
        raise InputError(f"{path}: holds a coordinate that is missing or not finite")
    return points


def _read_matlab(path: Path) -> Any:
    from scipy.io import loadmat  # slow to import

    try:
        variables = {name: value for name, value in loadmat(path).items() if name[0] != "_"}
    except NotImplementedError:
        raise InputError(f"{path}: is a MATLAB v7.3 file; save it with -v7") from None
    if "image_info" in variables:  # ShanghaiTech
        return variables["image_info"][0, 0][0, 0][0]
    for name in ("annPoints", "points"):
        if name in variables:
            return variables[name]
    if len(variables) != 1:
        raise InputError(f"{path}: holds {sorted(variables)}; name the points `annPoints`")
    return variables.popitem()[1]


def _read_json(path: Path, content: Any) -> list[Labels]:
    if isinstance(content, dict) and "shapes" in content:
        return [_read_labelme(path, content)]
    if isinstance(content, dict) and "images" in content:
        return _read_coco(path, content)
    raise InputError(f"{path}: is neither LabelMe (no `shapes`) nor COCO (no `images`)")


def _size(width: Any, height: Any) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if all(size) else None


def labelme_size(content: dict[str, Any]) -> Size | None:
    return _size(content.get("imageWidth"), content.get("imageHeight"))


def _heads(
    path: Path, photo: str, size: Size | None, points: list[Any], centres: list[Any], shapes: int
) -> Labels:
    """A tool's points or, if it has none, the centres of its boxes.

    Next to points, a box is more likely a second mark of the same person than another person.
    """
    heads = points or centres
    if shapes and not heads:
        raise InputError(f"{path}: has shapes for {photo or 'its photo'}, but no points or boxes")
    return Labels(_points(path, heads), photo, size, ignored=shapes - len(heads))


def _read_labelme(path: Path, content: dict[str, Any]) -> Labels:
    points, centres, others = [], [], 0
    for shape in content["shapes"]:
        kind = shape.get("shape_type")
        if kind in ("point", "points"):
            points += shape["points"]
        elif kind == "rectangle":
            centres.append(_points(path, shape["points"]).mean(axis=0))
        elif kind == "circle":
            centres.append(shape["points"][0])
        else:
            others += 1
    photo, shapes = content.get("imagePath") or "", len(points) + len(centres) + others
    return _heads(path, photo, labelme_size(content), points, centres, shapes)


def _read_cvat(path: Path) -> list[Labels]:
    images = ElementTree.parse(path).findall("image")
    if not images:
        raise InputError(f"{path}: has no <image>; export the task as 'CVAT for images'")
    labels = []
    for image in images:
        points, centres, others = [], [], 0
        for shape in image:
            value = shape.attrib
            if shape.tag == "points":
                pairs = value["points"].split(";")
                points += [[float(number) for number in pair.split(",")] for pair in pairs]
            elif shape.tag == "box":
                centres.append(
                    [(float(value[a + "tl"]) + float(value[a + "br"])) / 2 for a in "xy"]
                )
            elif shape.tag == "ellipse":
                centres.append([float(value["cx"]), float(value["cy"])])
            elif shape.tag != "tag":
                others += 1
        size = _size(image.get("width"), image.get("height"))
        shapes = len(points) + len(centres) + others
        labels.append(_heads(path, image.attrib["name"], size, points, centres, shapes))
    return labels


def _read_coco(path: Path, content: dict[str, Any]) -> list[Labels]:
    categories = {str(category["id"]): category for category in content.get("categories", [])}
    used = {str(annotation.get("category_id")) for annotation in content["annotations"]}
    people = _people_category(path, {id: categories.get(id, {}).get("name", id) for id in used})
    names = categories.get(people, {}).get("keypoints") or []

    heads: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
    ignored = dict.fromkeys(heads, 0)
    for annotation in content["annotations"]:
        if (image := str(annotation["image_id"])) not in heads:
            raise InputError(f"{path}: an annotation has image_id {image}, which no image has")
        if int(annotation.get("iscrowd") or 0) or str(annotation.get("category_id")) != people:
            ignored[image] += 1
        else:
            heads[image] += _coco_heads(annotation, names)
    return [
        Labels(
            _points(path, heads[str(image["id"])]),
            image["file_name"],
            _size(image.get("width"), image.get("height")),
            size_shows_frame=False,  # Label Studio can write the stored size with upright points
            ignored=ignored[str(image["id"])],
        )
        for image in content["images"]
    ]


def _people_category(path: Path, names: dict[str, str]) -> str:
    """The id of the only category in use, else of the one called head, else of person."""
    for wanted in (None, ("head", "heads"), ("person", "people", "pedestrian")):
        ids = [id for id, name in names.items() if wanted is None or name.lower() in wanted]
        if len(ids) == 1 or not names:
            return "".join(ids)
    raise InputError(f"{path}: mixes {sorted(names.values())}; call the one to count `head`")


def _coco_heads(annotation: dict[str, Any], names: list[str]) -> list[Any]:
    """Named keypoints are parts of one person, and unnamed ones a head each. Else, a box."""
    keypoints = np.asarray(annotation.get("keypoints") or [], dtype=float).reshape(-1, 3)
    labelled = np.flatnonzero(keypoints[:, 2] > 0).tolist()
    if labelled and len(names) > 1:
        on_head = [index for index in labelled if "head" in names[index].lower()]
        labelled = (on_head or labelled)[:1]  # in COCO's own order, the nose comes first
    if labelled:
        return list(keypoints[labelled, :2])
    x, y, width, height = map(float, annotation["bbox"])
    return [[x + width / 2, y + height / 2]]
