"""Makes the starter heads' training set, by pasting masked objects onto labelled photos.

    python tools/starter_heads/scenes.py scenes --coco ANNOTATIONS IMAGES --foreground MASKS IMAGES

It writes images and a COCO file. A photo keeps its own objects, so that they are not learnt as
background. Each pasted object is a class of its own, which makes the heads keep the features
that tell objects apart.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools.coco import COCO

from mmscformer.console import with_progress
from mmscformer.data import rle
from mmscformer.data.transforms import resize_labels

SIDE = 256
MIN_CUTOUT_AREA, MAX_CUTOUTS_PER_CATEGORY = 40 * 40, 60
MIN_VISIBLE_AREA = 24
rng = np.random.default_rng(0)


class Photo(NamedTuple):
    pixels: np.ndarray
    objects: np.ndarray  # Each pixel's object, from 1. The background is 0.
    names: list[str]  # Each object's class.


def log_uniform(low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def areas_of(photo: Photo) -> np.ndarray:
    return np.bincount(photo.objects.ravel(), minlength=len(photo.names) + 1)[1:]


def read_coco(annotations: str, folder: str) -> Iterator[Photo]:
    coco = COCO(annotations)
    for image_id, labels in coco.imgToAnns.items():
        if any(label["iscrowd"] for label in labels):
            continue
        pixels: Any = cv2.imread(str(Path(folder, coco.imgs[image_id]["file_name"])))
        labels = sorted(labels, key=lambda label: -label["area"])
        objects = np.zeros(pixels.shape[:2], np.uint16)
        for number, label in enumerate(labels, 1):
            objects[coco.annToMask(label) > 0] = number
        yield Photo(pixels, objects, [coco.cats[label["category_id"]]["name"] for label in labels])


def read_foregrounds(masks: str, folder: str) -> Iterator[Photo]:
    for file in sorted(Path(masks).glob("*.png")):
        mask: Any = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE)
        count, objects = cv2.connectedComponents((mask > 127).astype(np.uint8))
        pixels: Any = cv2.imread(str(Path(folder, file.stem + ".jpg")))
        yield Photo(pixels, objects.astype(np.uint16), [f"foreground {file.stem}"] * (count - 1))


def cut_out(photos: list[Photo]) -> list[np.ndarray]:
    """Return the objects that are large and in one piece, as BGRA images."""
    by_category: dict[str, list[np.ndarray]] = {}
    for photo in photos:
        for number, name in enumerate(photo.names, 1):
            mask = (photo.objects == number).astype(np.uint8)
            x, y, width, height = cv2.boundingRect(mask)
            is_large = mask.sum() >= max(MIN_CUTOUT_AREA, 0.25 * width * height)
            if is_large and cv2.connectedComponents(mask)[0] == 2:
                window = np.s_[y : y + height, x : x + width]
                cutout = np.dstack([photo.pixels[window], 255 * mask[window]])
                by_category.setdefault(name, []).append(cutout)
    return [cutout for some in by_category.values() for cutout in some[:MAX_CUTOUTS_PER_CATEGORY]]


def make_background(photos: list[Photo]) -> Photo:
    """Return a random square of one photo, or of four in a grid."""
    scene = Photo(np.zeros((SIDE, SIDE, 3), np.float32), np.zeros((SIDE, SIDE), np.uint16), [])
    size = int(rng.choice([SIDE, SIDE // 2]))
    for y, x in product(range(0, SIDE, size), repeat=2):
        photo = photos[rng.integers(len(photos))]
        height, width = photo.objects.shape
        side = round(min(height, width) * log_uniform(0.5, 1))
        top, left = rng.integers([height - side + 1, width - side + 1])
        window, cell = (
            np.s_[top : top + side, left : left + side],
            np.s_[y : y + size, x : x + size],
        )
        scene.pixels[cell] = cv2.resize(
            photo.pixels[window], (size, size), None, 0, 0, cv2.INTER_AREA
        )
        objects = resize_labels(photo.objects[window], (size, size))
        scene.objects[cell] = np.where(objects, objects + len(scene.names), 0)
        scene.names.extend(photo.names)
    return scene


def paste(scene: Photo, cutout: np.ndarray, name: str, size: float, angle: float) -> None:
    """Paste one copy at a random place, and let some of the background show through it."""
    stretch = log_uniform(0.8, 1.25)
    factor = size / np.sqrt(cutout.shape[0] * cutout.shape[1])
    shape = np.maximum(2, np.array(cutout.shape[1::-1]) * factor * [stretch, 1 / stretch])
    width, height = shape.astype(int).tolist()
    cutout = cv2.resize(cutout, (width, height), interpolation=cv2.INTER_AREA)
    move = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    move[:, 2] += rng.uniform(0.03, 0.97, 2) * SIDE - shape / 2
    placed = cv2.warpAffine(cutout[:, :: rng.choice([1, -1])], move, (SIDE, SIDE))
    alpha = cv2.GaussianBlur(placed[..., 3] / np.float32(255), (0, 0), rng.uniform(0.3, 1))
    mask = alpha > 0.5
    covered = areas_of(scene._replace(objects=scene.objects[mask]))
    if not mask.any() or (covered > 0.5 * areas_of(scene)).any():
        return
    colours, behind = placed[..., :3], scene.pixels[mask].mean(axis=0)
    colours = behind + rng.uniform(0.5, 1) * (colours - behind)  # As in haze or poor light.
    scene.pixels[:] += alpha[..., None] * (colours - scene.pixels)
    scene.names.append(name)
    scene.objects[mask] = len(scene.names)


def make_scene(photos: list[Photo], cutouts: list[np.ndarray]) -> Photo:
    scene = make_background(photos)
    sizes = sorted((log_uniform(12, 120) for _ in range(rng.integers(1, 4))), reverse=True)
    for size in sizes:
        index = rng.integers(len(cutouts))
        max_angle = rng.choice([15, 180])
        for _ in range(round(log_uniform(1, min(16, 400 / size)))):
            angle = rng.uniform(-max_angle, max_angle)
            paste(scene, cutouts[index], f"object {index}", size * log_uniform(0.7, 1.4), angle)
    pixels: Any = cv2.GaussianBlur(scene.pixels, (0, 0), log_uniform(0.2, 1.2))
    if rng.random() < 0.15:
        pixels[:] = pixels.mean(axis=2, keepdims=True)
    pixels *= rng.uniform(0.8, 1.1, 3) * rng.uniform(0.6, 1.2)
    return scene._replace(pixels=pixels.clip(0, 255).astype(np.uint8))


def annotations_of(scene: Photo) -> Iterator[tuple[str, dict[str, object]]]:
    areas = areas_of(scene)
    for index in np.flatnonzero(areas >= MIN_VISIBLE_AREA):
        mask = scene.objects == index + 1
        box = cv2.boundingRect(mask.astype(np.uint8))
        shape = dict(bbox=box, area=int(areas[index]), segmentation=rle.encode(mask), iscrowd=0)
        yield scene.names[index], shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--coco", nargs=2, action="append", default=[])
    parser.add_argument("--foreground", nargs=2, action="append", default=[])
    parser.add_argument("--scenes", type=int, default=16_000)
    args = parser.parse_args()
    photos = [photo for pair in args.coco for photo in read_coco(*pair)]
    photos += [photo for pair in args.foreground for photo in read_foregrounds(*pair)]
    cutouts = cut_out(photos)
    print(f"{len(photos):,} photos and {len(cutouts):,} objects to paste")

    (args.out_dir / "images").mkdir(parents=True)
    images: list[object] = []
    annotations: list[object] = []
    categories: dict[str, int] = {}
    for number in with_progress(range(args.scenes), "Pasting"):
        scene = make_scene(photos, cutouts)
        cv2.imwrite(str(args.out_dir / "images" / f"{number}.jpg"), scene.pixels)
        images.append(dict(id=number, file_name=f"{number}.jpg", width=SIDE, height=SIDE))
        for name, shape in annotations_of(scene):
            category = categories.setdefault(name, len(categories) + 1)
            annotations.append(
                dict(shape, id=len(annotations) + 1, image_id=number, category_id=category)
            )
    named = [dict(id=category, name=name) for name, category in categories.items()]
    contents = dict(images=images, annotations=annotations, categories=named)
    (args.out_dir / "annotations.json").write_text(json.dumps(contents))


if __name__ == "__main__":
    main()
