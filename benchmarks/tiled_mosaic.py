"""Compares a model's mask AP50 on square images with that of ``--tile`` on a mosaic of them.

    python benchmarks/tiled_mosaic.py MODEL ANNOTATIONS IMAGES OUT.png [--side 4096]

The images are pasted edge to edge, and repeat until the mosaic is full. Tiles have the images'
size, and because they overlap, most of them span several images.
"""

import argparse
import contextlib
import io
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmscformer import Predictor
from mmscformer.data import rle

Records = list[dict[str, Any]]


def mask_ap50(ground_truth: Records, detections: Records, side: int) -> float:
    """Return the mask AP50 of a single class, with no limit on the detections per image."""
    coco = COCO()
    coco.dataset = {
        "info": {},
        "categories": [{"id": 0}],
        "images": [
            dict(id=number, width=side, height=side)
            for number in {record["image_id"] for record in ground_truth + detections}
        ],
        "annotations": [
            dict(record, id=i, iscrowd=0, area=1) for i, record in enumerate(ground_truth, 1)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(detections), "segm")
        scoring.params.iouThrs, scoring.params.maxDets = np.array([0.5]), [len(detections)]
        scoring.params.areaRng = scoring.params.areaRng[:1]
        scoring.evaluate()
        scoring.accumulate()
    return float(scoring.eval["precision"].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "annotations", "images", "out"):
        parser.add_argument(name)
    parser.add_argument("--side", type=int, default=4096)
    args = parser.parse_args()
    coco = COCO(args.annotations)
    predictor = Predictor(args.model, score_threshold=0.05)
    images = list(coco.imgs.values())
    tile = images[0]["width"]
    size = (args.side, args.side)
    paths = [Path(args.images, image["file_name"]) for image in images]
    per_image = [prediction.objects for prediction in predictor(paths)]
    mosaic = Image.new("RGB", size)
    ground_truth, detections, mosaic_truth = [], [], []
    for cell, (top, left) in enumerate(itertools.product(range(0, args.side, tile), repeat=2)):
        number = cell % len(images)
        mosaic.paste(Image.open(paths[number]), (left, top))
        detections += [dict(record, image_id=cell) for record in per_image[number]]
        for record in coco.imgToAnns[images[number]["id"]]:
            mask = coco.annToMask(record).astype(bool)
            ground_truth.append(dict(image_id=cell, category_id=0, segmentation=rle.encode(mask)))
            moved = rle.encode_window(mask, top, left, size)
            mosaic_truth.append(dict(image_id=0, category_id=0, segmentation=moved))
    mosaic.save(args.out)
    score = mask_ap50(ground_truth, detections, tile)
    print(f"Separately: AP50 {score:.3f}, of {len(ground_truth):,} objects")
    start = time.process_time()
    objects = Predictor(args.model, score_threshold=0.05, tile=tile)(mosaic).objects
    seconds = time.process_time() - start
    score = mask_ap50(mosaic_truth, [dict(record, image_id=0) for record in objects], args.side)
    print(f"In tiles of {tile}: AP50 {score:.3f}, in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
