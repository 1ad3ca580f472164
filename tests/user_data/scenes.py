"""Three drawn images of nine shapes, as a COCO export and as mask folders."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from pycocotools import mask as mask_utils

CLASSES = ["wedge", "block", "円盤"]
PALETTE = [[0, 0, 0], [220, 60, 50], [50, 170, 80], [50, 90, 220]]
SIZES = [(80, 56), (56, 80), (80, 56)]
# Image, label and box. A wedge is its box's lower left half; the other two fill theirs.
SHAPES = [
    (0, 1, [4, 6, 24, 14]),
    (0, 0, [36, 8, 24, 20]),
    (0, 2, [58, 34, 16, 16]),
    (1, 2, [6, 4, 20, 22]),
    (1, 1, [32, 34, 18, 28]),
    (1, 0, [4, 50, 20, 24]),
    (2, 0, [6, 22, 28, 26]),
    (2, 1, [44, 4, 30, 12]),
    (2, 1, [52, 30, 14, 20]),
]


def ring(label, box):
    x, y, w, h = box
    return [x, y, *([x + w, y] if label else []), x + w, y + h, x, y + h]


def rle(image, label, box):
    width, height = SIZES[image]
    encoded = mask_utils.frPyObjects([ring(label, box)], height, width)[0]
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def mask(*shape):
    return mask_utils.decode(rle(*shape)).astype(bool)


def label_map(image):
    labels = np.zeros(SIZES[image][::-1], np.uint8)
    for shape in SHAPES:
        if shape[0] == image:
            labels[mask(*shape)] = shape[1] + 1
    return labels


def scene(index):
    image = Image.fromarray(np.array(PALETTE, np.uint8)[label_map(index)])
    ImageDraw.Draw(image).point((0, 0), "white")
    return image


def save_with_orientation(image, path, orientation=6):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)


def draw_images(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for image in range(3):
        scene(image).save(Path(folder, f"scene_{image + 1}.jpg"))


def draw_negatives(folder):
    """Draw other images that have the same labels."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for image in range(3):
        ImageOps.invert(scene(image)).save(Path(folder, f"scene_{image + 1}.jpg"))


def clean_coco():
    return {
        "info": {},
        "licenses": [],
        "images": [
            dict(id=i, file_name=f"scene_{i}.jpg", width=w, height=h)
            for i, (w, h) in enumerate(SIZES, 1)
        ],
        "categories": [dict(id=i, name=n, supercategory="") for i, n in enumerate(CLASSES, 1)],
        "annotations": [
            dict(
                id=number,
                image_id=image + 1,
                category_id=label + 1,
                bbox=list(box),
                area=int(mask(image, label, box).sum()),
                iscrowd=0,
                segmentation=[ring(label, box)],
            )
            for number, (image, label, box) in enumerate(SHAPES, 1)
        ],
    }


def write_instances(*quirks, name="labels.json"):
    """Write images/ and a COCO file. A quirk edits the dict, or returns the file's bytes."""
    draw_images("images")
    coco = clean_coco()
    written = [quirk(coco) for quirk in quirks]
    raw = next((result for result in written if isinstance(result, bytes)), None)
    Path(name).write_bytes(raw or json.dumps(coco).encode())
    return name


def write_semantic(convert=Image.fromarray):
    draw_images("images")
    Path("masks").mkdir(exist_ok=True)
    for image in range(3):
        convert(label_map(image)).save(f"masks/scene_{image + 1}.png")
