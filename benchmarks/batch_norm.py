"""Compares three ways to run a pre-trained backbone's BatchNorm, in short runs of a detector.

    mmscformer init boxes --data data/aquarium --arch l --epochs 2 -o aquarium.py
    python benchmarks/batch_norm.py aquarium.py OUT_DIR --updates 120 --seeds 0 1

The detector is the one that ``init`` plans for the data. First its heads are trained on the frozen
backbone, as the config says, because a short run with random heads would score next to nothing.
From there, each run trains the whole model with the COCO recipe's AdamW at 2e-4, in updates of 8
images. Finished runs are kept, so it can resume.
"""

import argparse
import json
import statistics
from pathlib import Path

from mmengine.config import Config

import mmscformer

TOTAL_BATCH = 8
# The number of images in a forward pass, and whether the statistics are frozen.
WAYS = {"frozen": (2, True), "over_2_images": (2, False), "over_8_images": (8, False)}


def finished(cfg: Config, work_dir: Path, **options: int) -> float:
    """Train unless that is done already, and return the AP50 at the end."""
    cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = cfg.train_cfg.max_iters
    cfg.report = False
    record = work_dir / "run.json"
    if not (record.is_file() and json.loads(record.read_bytes())["finished"]):
        mmscformer.train(cfg, work_dir=work_dir, restart=True, **options)
    return json.loads(record.read_bytes())["metrics"]["coco/bbox_mAP_50"]


def train_heads(config: Path, work_dir: Path) -> Path:
    cfg = mmscformer.load_config(config)
    cfg.model.backbone.update(frozen_stages=4, norm_eval=True)
    print(f"heads alone: an AP50 of {finished(cfg, work_dir):.3f}")
    return work_dir / f"iter_{cfg.train_cfg.max_iters}.pth"


def score(config: Path, start: Path, work_dir: Path, way: str, updates: int, seed: int) -> float:
    batch_size, is_frozen = WAYS[way]
    cfg = mmscformer.load_config(config)
    cfg.load_from = str(start)
    cfg.model.backbone.update(frozen_stages=-1, norm_eval=is_frozen)
    cfg.optim_wrapper.optimizer = dict(type="AdamW", lr=2e-4, weight_decay=1e-4)
    cfg.optim_wrapper.paramwise_cfg = None
    cfg.train_dataloader.batch_size = batch_size
    cfg.train_cfg.max_iters = updates
    cfg.randomness = dict(seed=seed)
    return finished(cfg, work_dir, accumulate=TOTAL_BATCH // batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="written by `mmscformer init boxes`")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--updates", type=int, default=120)
    args = parser.parse_args()
    start = train_heads(args.config, args.out_dir / "heads")
    scores: dict[str, list[float]] = {way: [] for way in WAYS}
    for seed in args.seeds:
        for way in WAYS:
            work_dir = args.out_dir / f"{way}_{seed}"
            scores[way].append(score(args.config, start, work_dir, way, args.updates, seed))
    for way, values in scores.items():
        print(f"{way}: a median AP50 of {statistics.median(values):.3f}, from {values}")


if __name__ == "__main__":
    main()
