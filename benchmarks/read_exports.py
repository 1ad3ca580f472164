"""Times the reading of YOLO, Pascal VOC and LabelMe exports of many images.

    python benchmarks/read_exports.py PHOTO --images 5000 50000

Each image is a link to PHOTO, with seven dummy boxes. It reports the CPU time to build a
training set with an empty validation cache. Needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from mmscformer.det.dataset import CheckedCocoDataset

CLASSES = list("abcdefg")


def yolo(boxes: np.ndarray, size: tuple[int, int], name: str) -> str:
    rows = np.hstack([boxes.mean(axis=1) / size, np.ptp(boxes, axis=1) / size])
    return "".join(f"{label} {' '.join(map(str, row))}\n" for label, row in enumerate(rows))


def voc(boxes: np.ndarray, size: tuple[int, int], name: str) -> str:
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for label, ((x1, y1), (x2, y2)) in zip(CLASSES, boxes, strict=True)
    )
    return f"<annotation><filename>{name}</filename>{objects}</annotation>"


def labelme(boxes: np.ndarray, size: tuple[int, int], name: str) -> str:
    shapes = [
        dict(label=label, points=box, shape_type="rectangle")
        for label, box in zip(CLASSES, boxes.tolist(), strict=True)
    ]
    return json.dumps(dict(shapes=shapes, imagePath=name))


FORMATS = {"yolo": (yolo, ".txt"), "voc": (voc, ".xml"), "labelme": (labelme, ".json")}


def write_export(folder: Path, label_format: str, photo: Path, images: int) -> None:
    as_text, suffix = FORMATS[label_format]
    size = Image.open(photo).size
    rng = np.random.default_rng(0)
    folder.mkdir()
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    for number in range(images):
        link = folder / f"{number}{photo.suffix}"
        link.symlink_to(photo.resolve())
        boxes = rng.integers(2, min(size) // 2, (len(CLASSES), 2, 2)).cumsum(axis=1)
        link.with_suffix(suffix).write_text(as_text(boxes, size, link.name))


def measure(folder: Path, label_format: str) -> None:
    os.environ["TORCH_HOME"] = str(folder.parent / "cache")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.process_time()
    dataset = CheckedCocoDataset(
        ann_file=str(folder), label_format=label_format, metainfo=dict(classes=CLASSES)
    )
    seconds = time.process_time() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{label_format}: {len(dataset):,} images, {seconds:.1f} s, {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[5_000, 50_000])
    args = parser.parse_args()
    for label_format in FORMATS:
        for images in args.images:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name, "export")
                write_export(folder, label_format, args.photo, images)
                # Peak memory is per process, so each measurement gets a new one.
                context = multiprocessing.get_context("fork")
                process = context.Process(target=measure, args=(folder, label_format))
                process.start()
                process.join()


if __name__ == "__main__":
    main()
