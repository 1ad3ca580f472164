"""Writes the synthetic scenes as YOLO, VOC and LabelMe exports."""

import json
from pathlib import Path

from ..user_data import scenes

NAMES = "names: [wedge, block, 円盤]\n"


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def edit(pattern, change):
    for path in Path().glob(pattern):
        put(path, change(path.read_text("utf-8")))


def shapes_of(image):
    return [(label, box) for number, label, box in scenes.SHAPES if number == image]


def yolo(images="set/train/images", labels="set/train/labels", polygons=False):
    scenes.draw_images(images)
    for image, size in enumerate(scenes.SIZES):
        lines = []
        for label, (x, y, w, h) in shapes_of(image):
            pixels = scenes.ring(label, (x, y, w, h)) if polygons else [x + w / 2, y + h / 2, w, h]
            fractions = (value / size[i % 2] for i, value in enumerate(pixels))
            lines.append(" ".join(map(str, [label, *fractions])) + "\n")
        put(f"{labels}/scene_{image + 1}.txt", "".join(lines))


def voc(images="set/JPEGImages", labels="set/Annotations"):
    scenes.draw_images(images)
    for image, (width, height) in enumerate(scenes.SIZES):
        objects = "".join(
            f"<object><name>{scenes.CLASSES[label]}</name><difficult>0</difficult><bndbox>"
            f"<xmin>{x}</xmin><xmax>{x + w}</xmax><ymin>{y}</ymin><ymax>{y + h}</ymax>"
            "</bndbox></object>\n"
            for label, (x, y, w, h) in shapes_of(image)
        )
        size = f"<size><width>{width}</width><height>{height}</height><depth/></size>"
        name = f"scene_{image + 1}"
        text = f"<annotation><filename>{name}.jpg</filename>{size}\n{objects}</annotation>"
        put(f"{labels}/{name}.xml", text)


def labelme(change=lambda contents: None, images="set", labels="set"):
    scenes.draw_images(images)
    for image, (width, height) in enumerate(scenes.SIZES):
        shapes = []
        for label, box in shapes_of(image):
            ring = scenes.ring(label, box)
            points = [ring[i : i + 2] for i in range(0, len(ring), 2)]
            kind, points = ("rectangle", points[::2]) if label == 1 else ("polygon", points)
            shapes.append(dict(label=scenes.CLASSES[label], points=points, shape_type=kind))
        name = f"scene_{image + 1}"
        contents = dict(
            shapes=shapes, imagePath=f"{name}.jpg", imageWidth=width, imageHeight=height
        )
        change(contents)
        put(f"{labels}/{name}.json", json.dumps(contents))
