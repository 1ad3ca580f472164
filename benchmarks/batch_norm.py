"""Compares three ways to run a pre-trained backbone's BatchNorm, in short runs of a detector.

    mmscformer init boxes --data data/aquarium --arch l --epochs 6 -o aquarium.py
    python benchmarks/batch_norm.py aquarium.py OUT_DIR

The detector is the one that ``init`` plans for the data, with nothing frozen. The backbone has
the COCO recipe's AdamW at 2e-4, and the heads five times that, as the runs are short. Every run
makes the same number of updates of 8 images. Finished runs are kept, so it can resume.
"""

import argparse
import json
import statistics
from pathlib import Path

import mmscformer

TOTAL_BATCH = 8
# The number of images in a forward pass, and whether the statistics are frozen.
WAYS = {"frozen": (2, True), "over_2_images": (2, False), "over_8_images": (8, False)}


def score(config: Path, work_dir: Path, way: str, seed: int) -> float:
    batch_size, is_frozen = WAYS[way]
    cfg = mmscformer.load_config(config)
    cfg.model.backbone.update(frozen_stages=-1, norm_eval=is_frozen)
    cfg.optim_wrapper.optimizer = dict(type="AdamW", lr=1e-3, weight_decay=1e-4)
    cfg.optim_wrapper.paramwise_cfg = dict(custom_keys=dict(backbone=dict(lr_mult=0.2)))
    cfg.train_dataloader.batch_size = batch_size
    cfg.train_cfg.val_interval = cfg.train_cfg.max_iters
    cfg.randomness = dict(seed=seed)
    cfg.report = False
    record = work_dir / "run.json"
    if not (record.is_file() and json.loads(record.read_bytes())["finished"]):
        mmscformer.train(cfg, work_dir=work_dir, accumulate=TOTAL_BATCH // batch_size, resume=True)
    return json.loads(record.read_bytes())["metrics"]["coco/bbox_mAP_50"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="written by `mmscformer init boxes`")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    scores: dict[str, list[float]] = {way: [] for way in WAYS}
    for seed in args.seeds:
        for way in WAYS:
            scores[way].append(score(args.config, args.out_dir / f"{way}_{seed}", way, seed))
    for way, values in scores.items():
        print(f"{way}: a median AP50 of {statistics.median(values):.3f}, from {values}")


if __name__ == "__main__":
    main()
