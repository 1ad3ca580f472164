"""Times our COCO reader against mmdet's, on a sample repeated up to COCO train's size.

python benchmarks/read_coco.py data/coco --images 118000 --objects 860000
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmscformer.det.dataset import CheckedCocoDataset, CocoDataset


def write_repeated(root: Path, folder: Path, count: int, objects: int) -> None:
    """Write labels.json, and a link for each image, so that every image has a unique name."""
    sample = json.loads((root / "annotations/instances_train2017.json").read_text())
    by_image: dict[int, list[dict[str, object]]] = {}
    for record in sample["annotations"]:
        by_image.setdefault(record["image_id"], []).append(record)
    originals = [image for image in sample["images"] if image["id"] in by_image]
    images, annotations = [], []
    for number in range(count):
        image = originals[number % len(originals)]
        (folder / f"{number}.jpg").symlink_to(root.resolve() / "train2017" / image["file_name"])
        images.append({**image, "id": number, "file_name": f"{number}.jpg"})
        records = by_image[image["id"]]
        while len(annotations) < objects * (number + 1) // count:
            record = records[len(annotations) % len(records)]
            annotations.append({**record, "id": len(annotations) + 1, "image_id": number})
    coco = {**sample, "images": images, "annotations": annotations}
    (folder / "labels.json").write_text(json.dumps(coco))


def measure(dataset_class: type, folder: Path) -> float:
    os.environ["TORCH_HOME"] = str(folder / "cache")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    dataset = dataset_class(
        ann_file=str(folder / "labels.json"),
        data_prefix=dict(img=str(folder)),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
        pipeline=[dict(type="mmdet.LoadAnnotations", with_mask=True)],
    )
    seconds = time.perf_counter() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    result = f"{len(dataset):,} images, {seconds:.1f} s, {megabytes:.0f} MB"
    print(f"{dataset_class.__name__}: {result}", file=sys.stderr)
    return seconds


def seconds_to_read(coco: Path, images: int, objects: int) -> list[float]:
    """Return the time of mmdet's reader, and that of ours without and with its cache."""

    def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
        with multiprocessing.get_context("fork").Pool(1) as pool:  # Peak memory is per process.
            return pool.apply(function, arguments)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(write_repeated, coco, folder, images, objects)
        classes = (CocoDataset, CheckedCocoDataset, CheckedCocoDataset)
        return [in_new_process(measure, dataset_class, folder) for dataset_class in classes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--objects", type=int, default=860_000)
    args = parser.parse_args()
    seconds_to_read(args.coco, args.images, args.objects)


if __name__ == "__main__":
    main()
