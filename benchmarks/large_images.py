"""Measures the peak memory and CPU time of ``init``'s Mask R-CNN on large images.

    python benchmarks/large_images.py OUT_DIR WIDTH HEIGHT OBJECTS [--no-pretrained]

It runs init, trains for two steps, validates and writes the report, keeping every detection.
Needs Linux.
"""

import argparse
import json
import resource
from pathlib import Path

import numpy as np
from PIL import Image

import mmscformer


def write_dataset(folder: Path, width: int, height: int, objects: int) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    side = min(width, height) / objects**0.5 / 2
    rng = np.random.default_rng(0)
    coco: dict[str, list[object]] = dict(
        images=[], annotations=[], categories=[dict(id=1, name="a")]
    )
    for number in range(5):
        Image.new("RGB", (width, height), "grey").save(folder / f"images/{number}.jpg")
        coco["images"].append(dict(id=number, file_name=f"{number}.jpg"))
        for x, y in (rng.random((objects, 2)) * (width - side, height - side)).tolist():
            polygon = [x, y, x + side, y, x + side, y + side, x, y + side]
            coco["annotations"].append(dict(image_id=number, category_id=1, segmentation=[polygon]))
    (folder / "labels.json").write_text(json.dumps(coco))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("size", type=int, nargs=2)
    parser.add_argument("objects", type=int)
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false")
    args = parser.parse_args()
    folder = args.out_dir
    write_dataset(folder, *args.size, args.objects)
    data = mmscformer.DetectionData(
        train_ann=folder / "labels.json", train_images=folder / "images"
    )
    config = mmscformer.init_config(
        folder / "config.py", data, pretrained=args.pretrained, force=True
    )
    options = {"train_cfg.max_iters": 2, "model.test_cfg.rcnn.score_thr": 0}
    mmscformer.train(config.path, work_dir=folder / "run", restart=True, cfg_options=options)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{usage.ru_maxrss / 1e6:.2f} GB, {usage.ru_utime + usage.ru_stime:.0f} CPU s")


if __name__ == "__main__":
    main()
