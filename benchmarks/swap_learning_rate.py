"""Trains a stock model after `swap`, at several learning rates for its heads and its backbone.

    python benchmarks/swap_learning_rate.py retinanet data/bccd 2e-4,2e-4 1e-3,2e-4
    python benchmarks/swap_learning_rate.py deeplabv3plus data/camvid 2e-4,2e-4 2e-3,2e-4

The images are small, so that a run takes minutes on a CPU. Every fourth block of 16 training
images is held out and scored; the datasets' validation images are not used.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import mmscformer
from mmscformer.engine.config import write_config

JOBS: dict[str, dict[str, Any]] = dict(
    retinanet=dict(
        base="mmdet::retinanet/retinanet_r50_fpn_1x_coco.py",
        package="mmscformer.det",
        model=dict(bbox_head=dict(num_classes=3)),
        dataset=dict(
            type="CheckedCocoDataset",
            ann_file=".",
            label_format="voc",
            split="train",
            metainfo=dict(classes=["Platelets", "RBC", "WBC"]),
        ),
        size=205,
        scale=(256, 192),
        pack="PackDetInputs",
        evaluator=dict(type="CheckedCocoMetric", metric="bbox"),
        metrics=("coco/bbox_mAP_50", "coco/bbox_mAP"),
    ),
    deeplabv3plus=dict(
        base="mmseg::deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        package="mmscformer.seg",
        model=dict(
            data_preprocessor=dict(size=(144, 192), seg_pad_val=11),
            decode_head=dict(num_classes=11, ignore_index=11),
            auxiliary_head=dict(num_classes=11, ignore_index=11),
        ),
        dataset=dict(
            type="BaseSegDataset",
            data_prefix=dict(img_path="train/images", seg_map_path="train/masks"),
            metainfo=dict(classes=[str(label) for label in range(11)]),
        ),
        size=367,
        scale=(192, 144),
        pack="PackSegInputs",
        evaluator=dict(type="IoUMetric", ignore_index=11),
        metrics=("mIoU", "aAcc"),
    ),
)


def users_config(job: dict[str, Any], data_root: str, steps: int) -> dict[str, Any]:
    load, labels, pack = (
        dict(type=t) for t in ("LoadImageFromFile", "LoadAnnotations", job["pack"])
    )
    resize = dict(type="Resize", scale=job["scale"], keep_ratio=True)
    dataset = dict(job["dataset"], _delete_=True, data_root=data_root)
    held_out = [i for i in range(job["size"]) if i // 16 % 4 == 1]
    train = dict(
        dataset,
        indices=sorted(set(range(job["size"])) - set(held_out)),
        pipeline=[load, labels, resize, dict(type="RandomFlip", prob=0.5), pack],
    )
    val = dict(dataset, indices=held_out, pipeline=[load, resize, labels, pack], test_mode=True)
    loader = dict(num_workers=0, persistent_workers=False)
    return dict(
        _base_=[job["base"]],
        custom_imports=dict(imports=[job["package"]]),
        model=job["model"],
        train_dataloader=dict(
            loader, batch_size=4, sampler=dict(type="InfiniteSampler"), dataset=train
        ),
        val_dataloader=dict(loader, dataset=val),
        val_evaluator=dict(job["evaluator"], _delete_=True),
        train_cfg=dict(
            _delete_=True, type="IterBasedTrainLoop", max_iters=steps, val_interval=steps
        ),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=steps // 10),
            dict(type="HoldThenDecayLR", by_epoch=False),
        ],
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=steps)),
        log_processor=dict(by_epoch=False),
        log_level="ERROR",
        randomness=dict(seed=0),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=JOBS)
    parser.add_argument("data_root")
    parser.add_argument("rates", nargs="+", metavar="HEADS,BACKBONE")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--amp", action="store_true")
    args = parser.parse_args()
    job = JOBS[args.model]
    with tempfile.TemporaryDirectory() as folder:
        mine = Path(folder, "mine.py")
        write_config(mine, {"A user's config.": users_config(job, args.data_root, args.steps)})
        config = mmscformer.swap(mine, Path(folder, "swapped.py"), arch="s").path
        for rates in args.rates:
            heads, backbone = map(float, rates.split(","))
            options = {
                "optim_wrapper.optimizer.lr": heads,
                "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": backbone / heads,
                "optim_wrapper.paramwise_cfg.custom_keys.head.lr_mult": 1,
            }
            work_dir = Path(folder, rates)
            runner = mmscformer.train(config, work_dir=work_dir, amp=args.amp, cfg_options=options)
            metrics = runner.train_loop.metrics
            scores = ", ".join(f"{name} {metrics.get(name, 0):g}" for name in job["metrics"])
            print(f"{args.model}, heads {heads:g}, backbone {backbone:g}: {scores}", flush=True)


if __name__ == "__main__":
    main()
