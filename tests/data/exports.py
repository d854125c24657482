"""Label files as each tool writes them, for a photo `a.jpg` of SIZE.

A mark is (class, x, y). Each function writes them as boxes around those points.
"""

import json

SIZE = (160, 120)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def labelme(folder, marks, size=SIZE):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[x - 4, y - 4], [x + 4, y + 4]]}
        for name, x, y in marks
    ]
    _write(folder / "a.json", {"shapes": shapes, "imageWidth": size[0], "imageHeight": size[1]})


def cvat(folder, marks, size=SIZE):
    boxes = "".join(
        f'<box label="{name}" xtl="{x - 4}" ytl="{y - 4}" xbr="{x + 4}" ybr="{y + 4}"/>'
        for name, x, y in marks
    )
    image = f'<image name="a.jpg" width="{size[0]}" height="{size[1]}">{boxes}</image>'
    _write(folder / "annotations.xml", f"<annotations>{image}</annotations>")


def coco(folder, marks, size=SIZE, copies=1):
    names = sorted({name for name, *_ in marks})
    image = {"file_name": "a.jpg", "width": size[0], "height": size[1]}
    annotations = [
        {"image_id": copy, "category_id": names.index(name), "bbox": [x - 4, y - 4, 8, 8]}
        for name, x, y in marks
        for copy in range(copies)
    ]
    content = {
        "images": [image | {"id": copy} for copy in range(copies)],
        "annotations": annotations,
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
    }
    _write(folder / "coco.json", content)


def voc(folder, marks, size=SIZE):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x - 4}</xmin><ymin>{y - 4}</ymin>"
        f"<xmax>{x + 4}</xmax><ymax>{y + 4}</ymax></bndbox></object>"
        for name, x, y in marks
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    _write(folder / "Annotations/a.xml", f"<annotation>{sides}{objects}</annotation>")


def yolo(folder, marks, size=SIZE):
    names = sorted({name for name, *_ in marks})
    rows = (f"{names.index(name)} {x / size[0]} {y / size[1]} 0.05 0.05\n" for name, x, y in marks)
    _write(folder / "labels/a.txt", "".join(rows))
    _write(folder / "data.yaml", f"names: {names}\n")


def label_studio(folder, marks, size=SIZE, copies=1):
    def box(name, x, y):
        corner = {"x": 100 * x / size[0] - 2, "y": 100 * y / size[1] - 3, "width": 4, "height": 6}
        return {"type": "rectanglelabels", "value": corner | {"rectanglelabels": [name]}}

    annotations = [{"result": [box(*mark) for mark in marks]}] * copies
    task = {"data": {"image": "/data/upload/1/0a1b2c3d-a.jpg"}, "annotations": annotations}
    _write(folder / "project.json", [task])


def table(folder, marks, size=SIZE, copies=1):
    rows = (f"a.jpg,{x},{y},{name},{who}\n" for name, x, y in marks for who in range(copies))
    _write(folder / "heads.csv", "image,x,y,class,annotator\n" + "".join(rows))


TOOLS = [labelme, cvat, coco, voc, yolo, label_studio, table]
