"""What ``--tile`` costs: a model's mask AP50 on square images, and on one large image of them.

    python benchmarks/tiled_mosaic.py MODEL ANNOTATIONS IMAGES OUT.png [--side 4096]

The images are pasted edge to edge, and repeat until it is full. Tiles are of their size, and
because they overlap, most of them lie across several images.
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


def mask_ap50(truth: Records, found: Records, side: int) -> float:
    """Of one class, with no limit on the objects in an image."""
    coco = COCO()
    coco.dataset = {
        "info": {},
        "categories": [{"id": 0}],
        "images": [
            dict(id=number, width=side, height=side)
            for number in {each["image_id"] for each in truth + found}
        ],
        "annotations": [dict(each, id=i, iscrowd=0, area=1) for i, each in enumerate(truth, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(found), "segm")
        scoring.params.iouThrs, scoring.params.maxDets = np.array([0.5]), [len(found)]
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
    coco, predictor = COCO(args.annotations), Predictor(args.model, score_threshold=0.05)
    images = list(coco.imgs.values())
    tile, size = images[0]["width"], (args.side, args.side)
    paths = [Path(args.images, each["file_name"]) for each in images]
    alone = [each.objects for each in predictor(paths)]
    mosaic, truth, found, pasted = Image.new("RGB", size), [], [], []
    for cell, (top, left) in enumerate(itertools.product(range(0, args.side, tile), repeat=2)):
        number = cell % len(images)
        mosaic.paste(Image.open(paths[number]), (left, top))
        found += [dict(each, image_id=cell) for each in alone[number]]
        for each in coco.imgToAnns[images[number]["id"]]:
            mask = coco.annToMask(each).astype(bool)
            truth.append(dict(image_id=cell, category_id=0, segmentation=rle.encode(mask)))
            moved = rle.encode_window(mask, top, left, size)
            pasted.append(dict(image_id=0, category_id=0, segmentation=moved))
    mosaic.save(args.out)
    print(f"Separately: AP50 {mask_ap50(truth, found, tile):.3f}, of {len(truth):,} objects")
    start = time.process_time()
    objects = Predictor(args.model, score_threshold=0.05, tile=tile)(mosaic).objects
    seconds = time.process_time() - start
    score = mask_ap50(pasted, [dict(each, image_id=0) for each in objects], args.side)
    print(f"In tiles of {tile}: AP50 {score:.3f}, in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
