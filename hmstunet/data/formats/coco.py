"""COCO's JSON, with keypoints or boxes."""

from typing import Any

import numpy as np

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks, Shapes, head_of, size_of
from hmstunet.errors import InputError

NAME = "COCO"


def recognises(source: Source) -> bool:
    return source.has_key("images")


def read(source: Source) -> list[Marks]:
    content = source.json
    categories = {str(category["id"]): category for category in content.get("categories", [])}
    # Label Studio can write the stored size with upright points, so that size proves nothing.
    photos = {
        str(image["id"]): Marks(
            image["file_name"], size_of(image.get("width"), image.get("height"))
        )
        for image in content["images"]
    }
    if len(photos) < len(content["images"]):
        raise InputError(f"{source.path}: two images have the same id")
    for annotation in content["annotations"]:
        if (image := str(annotation["image_id"])) not in photos:
            raise InputError(
                f"{source.path}: an annotation has image_id {image}, which no image has"
            )
        category = categories.get(str(number := annotation.get("category_id")), {})
        shapes = photos[image].of(category.get("name", number))
        _add(shapes, annotation, category.get("keypoints") or [])
    return list(photos.values())


def _add(shapes: Shapes, annotation: dict[str, Any], names: list[str]) -> None:
    """Named keypoints are parts of one person, and unnamed ones a head each. Else, a box.

    An annotation is one mark of its own, so a box beside another's keypoints counts too.
    """
    keypoints = np.asarray(annotation.get("keypoints") or [], dtype=float).reshape(-1, 3)
    labelled = np.flatnonzero(keypoints[:, 2] > 0).tolist()
    box = [float(value or 0) for value in annotation.get("bbox") or ()]
    if int(annotation.get("iscrowd") or 0):
        shapes.unusable += 1
    elif labelled and len(names) > 1:
        shapes.points.append(head_of(list(keypoints[labelled, :2]), [names[i] for i in labelled]))
    elif labelled:
        shapes.points += list(keypoints[labelled, :2])
    elif any(box):
        x, y, width, height = box
        shapes.points.append([x + width / 2, y + height / 2])
    elif annotation.get("segmentation"):
        shapes.others += 1
    else:
        shapes.unusable += 1
